// One camera's large view: its picture, its lines and zones, its figures and its graph.

import { byId, setText } from "./dom.js";
import { Editor } from "./editor.js";
import { showFacts, showSteps } from "./panels.js";
import { Screen } from "./screen.js";

const dialog = byId("detail");
const frame = dialog.querySelector(".picture");

// Why drawings would not count, or would not last.
function caveats({ graph, has_folder: hasFolder }, steps) {
  const isIgnored = graph.script && steps.length && !steps.some((step) => step.verb === "drawn");
  return [
    isIgnored && `${graph.script} has no objects:drawn() for this camera, so what is drawn here counts nothing. Add it after track().`,
    !hasFolder && "The server has no --out, so what is drawn here is lost when it stops.",
  ];
}

export class Detail {
  // `onChanged` fetches the state.
  constructor(tiles, onChanged) {
    this.tiles = tiles;
    this.screen = new Screen(frame, () => this.fit());
    this.editor = new Editor(this.screen, onChanged);
    byId("close-detail").addEventListener("click", () => this.mayClose() && dialog.close());
    dialog.addEventListener("cancel", (event) => this.mayClose() || event.preventDefault());
    dialog.addEventListener("close", () => dialog.open || this.screen.show(null));
    // Not on the dialog, since a button that is hidden or disabled hands the focus to the body.
    document.addEventListener("keydown", (event) => {
      const isOnTop = dialog.open && document.querySelectorAll("dialog[open]").length === 1;
      if (isOnTop && this.press(event)) event.preventDefault();
    });
  }

  get name() {
    return this.screen.name;
  }

  get source() {
    return this.tiles.byName.get(this.name)?.source;
  }

  open(name) {
    setText(byId("detail-name"), name);
    setText(byId("caveats"), "");
    showSteps(byId("detail-steps"), []);
    this.screen.show(name);
    dialog.showModal();
    this.update();
    this.editor.pen.begin(null);
    this.fit();
  }

  // The frame takes the picture's shape, as far as the window is tall enough.
  fit() {
    const record = this.screen.record ?? this.tiles.byName.get(this.name)?.screen.record;
    frame.style.aspectRatio = record ? `${record.width} / ${record.height}` : "";
    this.editor.render();
  }

  update(state) {
    if (!dialog.open) return;
    const tile = this.tiles.byName.get(this.name);
    if (!tile) return dialog.close();
    this.screen.setSource(tile.source);
    this.editor.update(tile.source);
    showFacts(tile, this.screen.record ?? tile.screen.record);
    if (!state) return;
    const steps = state.graph.source === this.name ? state.graph.steps : [];
    showSteps(byId("detail-steps"), steps);
    setText(byId("caveats"), caveats(state, steps).filter(Boolean).join("\n"));
  }

  mayClose() {
    const { editor } = this;
    if (editor.isChanged) editor.showError("Save or discard the changes first.");
    return !editor.isChanged;
  }

  // Whether the key has been dealt with.
  press({ key, target }) {
    const [{ editor }, { pen }] = [this, this.editor];
    if (key === "Escape" && pen.kind) pen.begin(null);
    else if (key === "Escape") return !this.mayClose();
    else if (target.matches("input") || editor.isSaving) return false;
    else if (key === "Enter" && pen.kind && pen.canFinish) pen.finish();
    else if (["Delete", "Backspace"].includes(key) && editor.selected) editor.remove(editor.selected);
    else return false;
    return true;
  }
}
