// What all dialogs share: opening, submitting, closing, and the notices that show in every view.

import { explain } from "./client.js";
import { byId, element, setItems, setText } from "./dom.js";

// Rises whenever a dialog is opened, so that a late answer does not act on its next use.
const uses = new Map();

// A dialog covers the page's own notices, so each has a copy.
const copies = [...document.querySelectorAll("dialog")].map((dialog) => {
  const copy = Object.assign(element("div", "notices"), { role: "status" });
  dialog.prepend(copy);
  return copy;
});

// By the id of each one's place in the page. An empty text takes it away.
export function showNotices(texts) {
  for (const [id, text] of Object.entries(texts)) setText(byId(id), text ?? "");
  const shown = [...byId("notices").children].filter((notice) => notice.textContent);
  const items = shown.map((notice) => [notice.className, notice.textContent]);
  for (const copy of copies) setItems(copy, items, (item) => element("p", ...item));
}

export function openForm(id, errorText = "") {
  const dialog = byId(id);
  uses.set(id, (uses.get(id) ?? 0) + 1);
  setText(dialog.querySelector(".error"), errorText);
  dialog.querySelector(".buttons :last-child").disabled = false;
  dialog.showModal();
}

// The dialog stays open, with what was typed, until `act` succeeds. However it closes, it forgets
// what was typed, which may be a password.
export function onSubmit(id, act) {
  const [dialog, form] = [byId(id), byId(id).querySelector("form")];
  const submit = form.querySelector(".buttons :last-child");
  dialog.addEventListener("close", () => dialog.open || form.reset());
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const use = uses.get(id);
    submit.disabled = true;
    const errorText = await act(new FormData(form)).then(() => null, explain);
    if (use !== uses.get(id)) return;
    submit.disabled = false;
    if (errorText === null) dialog.close();
    else setText(form.querySelector(".error"), errorText);
  });
}

for (const button of document.querySelectorAll("[data-close]")) {
  button.addEventListener("click", () => button.closest("dialog").close());
}
