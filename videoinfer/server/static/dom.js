// Names, labels and messages come from outside, so they only ever become text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function button(content, onClick, className = "") {
  const made = Object.assign(element("button", className, content), { type: "button" });
  made.addEventListener("click", onClick);
  return made;
}

// Leaves text that is the same alone, so that it can be selected and is not read out again.
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

const shownIn = new WeakMap();

export function setItems(target, items, build) {
  const key = JSON.stringify(items);
  if (shownIn.get(target) !== key) target.replaceChildren(...items.map(build));
  shownIn.set(target, key);
}

// By code points, so that no emoji is cut in half.
export function shorten(text, maxLength) {
  const characters = [...text];
  return characters.length > maxLength ? `${characters.slice(0, maxLength - 1).join("")}…` : text;
}

export const number = (value) => value.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
