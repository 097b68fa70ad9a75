// A camera's lines and zones in the large view: their list, and the changes that await saving.

import { explain, request, sourcePath } from "./client.js";
import { button, byId, element, setItems, setText } from "./dom.js";
import { outlinesOf, totalsText } from "./outlines.js";
import { Pen } from "./pen.js";
import { duration } from "./words.js";

const HINTS = {
  line: "Drag across the path, or tap the line's two ends. Its arrow shows which way is “in”.",
  zone: "Tap each corner, and then the first one again. Or drag a rectangle.",
  move: "Drag a drawing, or one of its corners.",
  corners:
    "Drag a drawing, or one of its corners. On a selected zone, drag a small dot to add a corner, " +
    "or drop a corner on its neighbour to remove it.",
  none: "A line counts what crosses it, and a zone what stays in it.",
  blind: "Drawing needs a picture from the camera.",
};

// As the server takes and gives it, so that equal drawings have equal JSON.
const plain = ({ kind, name, points, linger_seconds: linger }) => ({
  kind,
  name: name.trim(),
  points,
  linger_seconds: linger ?? undefined,
});
const keyOf = (drawings) => JSON.stringify(drawings.map(plain));
// Totals belong to a name and its points, so a drawing that was moved or renamed has none yet.
const isSame = (a, b) => a.kind === b.kind && a.name.trim() === b.name.trim() && String(a.points) === String(b.points);

export class Editor {
  // `onSaved` fetches the state. `base` is the key of the stored drawings that these began as.
  constructor(screen, onSaved) {
    Object.assign(this, { screen, onSaved, name: null, drawings: [], base: "[]", selected: null });
    this.rows = new Map();
    this.pen = new Pen(screen, this);
    for (const kind of ["line", "zone"]) {
      byId(`add-${kind}`).addEventListener("click", () => {
        this.pen.begin(this.pen.kind === kind ? null : kind);
        screen.canvas.scrollIntoView({ block: "nearest" });
      });
    }
    byId("finish").addEventListener("click", () => this.pen.finish());
    byId("discard").addEventListener("click", () => this.reset());
    byId("editor").addEventListener("submit", (event) => {
      event.preventDefault();
      this.save();
    });
    addEventListener("beforeunload", (event) => this.isChanged && event.preventDefault());
  }

  get isChanged() {
    return keyOf(this.drawings) !== this.base;
  }

  get stored() {
    return this.source.drawings ?? [];
  }

  // Changes outlast a lost connection, a restart of the server, and a dialog that was forced shut.
  update(source) {
    const isOther = source.name !== this.name;
    Object.assign(this, { source, name: source.name });
    const isIdle = !(this.isChanged || this.pen.drag || this.pen.kind);
    if (isOther || (isIdle && keyOf(this.stored) !== this.base)) return this.reset();
    this.render();
  }

  reset() {
    this.drawings = structuredClone(this.stored);
    this.base = keyOf(this.stored);
    this.selected = null;
    this.showError("");
    this.list();
    this.pen.begin(null);
  }

  showError(text) {
    setText(byId("editor-error"), text);
    if (text) byId("editor-error").scrollIntoView({ block: "nearest" });
  }

  add(kind, points) {
    const taken = [...this.drawings, ...(this.source.geometry ?? [])];
    let number = 1;
    while (taken.some((other) => other.name === `${kind} ${number}`)) number++;
    this.drawings.push((this.selected = { kind, name: `${kind} ${number}`, points }));
    this.list();
  }

  change(drawing, fields) {
    Object.assign(drawing, fields);
    this.select(drawing);
  }

  remove(drawing) {
    this.drawings = this.drawings.filter((other) => other !== drawing);
    this.list();
    this.select(null);
    byId("add-line").focus();
  }

  select(drawing) {
    this.selected = drawing;
    this.render();
  }

  async save() {
    this.pen.finish();
    if (this.isSaving || !this.isChanged) return;
    const [{ name }, drawings] = [this, this.drawings.map(plain)];
    this.isSaving = true;
    this.showError("");
    this.render();
    try {
      await request(sourcePath(name), { method: "PATCH", body: { drawings }, timeout: false });
      await this.onSaved();
      if (name === this.name) {
        this.source = { ...this.source, drawings };
        this.reset();
      }
    } catch (error) {
      this.showError(`Not saved: ${explain(error)}`);
    }
    this.isSaving = false;
    this.render();
  }

  // Only when drawings come or go, since a field that is replaced loses the caret. The newest
  // is first, where a phone shows it with the picture.
  list() {
    this.rows = new Map(this.drawings.map((drawing) => [drawing, this.row(drawing)]));
    byId("drawings").replaceChildren(...[...this.rows.values()].reverse());
  }

  row(drawing) {
    const field = (properties, read) => {
      const input = Object.assign(element("input"), properties);
      input.addEventListener("input", () => this.change(drawing, read(input)));
      return input;
    };
    const { kind, name, linger_seconds: linger } = drawing;
    const naming = field(
      { value: name, required: true, maxLength: 200, pattern: ".*\\S.*", ariaLabel: `Name of the ${kind}` },
      (input) => ({ name: input.value }),
    );
    const lingering = field(
      { type: "number", min: 0, step: "any", value: linger ?? "", placeholder: "never" },
      (input) => ({ linger_seconds: input.value ? input.valueAsNumber : null }),
    );
    const reverse = () => this.change(drawing, { points: [...drawing.points].reverse() });
    const row = element(
      "li",
      kind,
      element("div", "", naming, button("Delete", () => this.remove(drawing), "danger")),
      element(
        "div",
        "",
        element("span", "counts"),
        ...(kind === "line" ? [button("Reverse", reverse)] : []),
      ),
      ...(kind === "zone" ? [element("label", "quiet", "Linger event after", lingering, "s")] : []),
    );
    row.addEventListener("focusin", () => this.select(drawing));
    return row;
  }

  render() {
    const { screen, pen, selected, isChanged } = this;
    const running = outlinesOf(this.source);
    const scripted = running.filter((own) => !this.stored.some((other) => isSame(own, other)));
    const drawn = this.drawings.map((drawing) => {
      const totals = running.find((own) => isSame(own, drawing))?.totals;
      const outline = { ...drawing, totals, selected: drawing === selected };
      const row = this.rows.get(drawing);
      row.classList.toggle("selected", outline.selected);
      const isStored = this.base.includes(JSON.stringify(plain(drawing)));
      setText(row.querySelector(".counts"), summary(outline) || (isStored ? "not counting" : "not saved"));
      return { ...outline, movable: !pen.kind };
    });
    screen.setOutlines([...scripted, ...drawn, ...pen.outlines]);
    setItems(byId("scripted"), scripted.map((own) => [own.kind, own.name, summary(own)]), scriptedRow);

    for (const kind of ["line", "zone"]) {
      Object.assign(byId(`add-${kind}`), { disabled: !screen.area, ariaPressed: pen.kind === kind });
    }
    // Not by what is selected, or a row would move away between the press and release of its button.
    const idle = drawn.some(({ kind }) => kind === "zone") ? "corners" : drawn.length ? "move" : "none";
    setText(byId("hint"), HINTS[screen.area ? (pen.kind ?? idle) : "blind"]);
    byId("finish").hidden = !(pen.kind === "zone" && pen.canFinish);
    byId("saving").hidden = !isChanged;
    byId("editor-fields").disabled = Boolean(this.isSaving);
    setText(byId("save"), this.isSaving ? "Saving…" : "Save");
    byId("slow-note").hidden = !this.isSaving || running.length > 0;
    byId("conflict").hidden = this.isSaving || !isChanged || keyOf(this.stored) === this.base;
    if (!isChanged) this.showError("");
  }
}

function summary(outline) {
  const { left, dwell_seconds: seconds } = outline.totals ?? {};
  return totalsText(outline) + (left ? `, mean stay ${duration(seconds / left)}` : "");
}

const scriptedRow = ([kind, name, counts]) =>
  element(
    "li",
    kind,
    element("div", "", element("b", "", name), element("span", "quiet", "set in the script")),
    element("span", "counts", counts),
  );
