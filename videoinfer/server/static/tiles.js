// The grid of cameras. Tiles keep their places and sizes while their contents change.

import { byId, element, setText } from "./dom.js";
import { outlinesOf } from "./outlines.js";
import { Screen } from "./screen.js";

// A camera counts as failing for so long after a frame did, so that the notice does not flicker.
const FAILING_MILLISECONDS = 5000;

export const inOrder = new Intl.Collator(undefined, { numeric: true }).compare;
const brief = new Intl.NumberFormat("en", { notation: "compact" }).format;

export const perSecond = (rate) => rate.toFixed(rate < 10 ? 1 : 0);
export const milliseconds = (seconds) => (seconds == null ? "–" : `${Math.round(seconds * 1000)} ms`);

class Tile {
  constructor(name, onOpen) {
    const frame = element("span", "picture", element("canvas"), element("span"));
    this.figures = element("span", "figures");
    const caption = element("span", "caption", element("span", "name", name), this.figures);
    this.button = element("button", "tile", frame, caption);
    this.button.addEventListener("click", () => onOpen(name));
    this.screen = new Screen(frame);
    this.screen.show(name);
  }

  update(source) {
    const before = this.source ?? { dropped: source.dropped, failed: source.failed };
    const [count, seconds] = source.delays ?? [0, 0];
    const [countBefore, secondsBefore] = before.delays ?? [0, 0];
    if (count > countBefore) this.delay = (seconds - secondsBefore) / (count - countBefore);
    if (source.state !== "running") this.delay = null;
    this.source = source;
    if (source.failed > before.failed) this.failedAt = performance.now();
    this.screen.setSource(source);
    this.screen.setOutlines(outlinesOf(source));
    Object.assign(this.button.dataset, {
      state: source.state,
      failed: source.status === "failed" || (/connecting/.test(source.state) && Boolean(source.message)),
      dropping: source.dropped > before.dropped,
    });
    this.button.title = source.message ?? source.name;
    const figures = [
      `${perSecond(source.processed_per_second)} fps`,
      this.delay != null && milliseconds(this.delay),
      `${brief(source.dropped)} dropped`,
    ];
    setText(this.figures, figures.filter(Boolean).join(" · "));
  }
}

export class Tiles {
  constructor(onOpen) {
    this.onOpen = onOpen;
    this.byName = new Map();
    this.inView = new Set();
    this.watching = new IntersectionObserver((entries) => {
      for (const entry of entries) {
        entry.isIntersecting ? this.inView.add(entry.target) : this.inView.delete(entry.target);
      }
    });
    byId("filter").addEventListener("input", () => this.arrange());
  }

  update(sources) {
    const names = new Set(sources.map((source) => source.name));
    for (const [name, tile] of this.byName) {
      if (names.has(name)) continue;
      this.watching.unobserve(tile.button);
      this.inView.delete(tile.button);
      tile.screen.close();
      tile.button.remove();
      this.byName.delete(name);
    }
    let next = null;
    for (const source of [...sources].sort((a, b) => inOrder(b.name, a.name))) {
      let tile = this.byName.get(source.name);
      if (!tile) {
        this.byName.set(source.name, (tile = new Tile(source.name, this.onOpen)));
        byId("wall").insertBefore(tile.button, next);
        this.watching.observe(tile.button);
      }
      tile.update(source);
      next = tile.button;
    }
    this.arrange();
  }

  arrange() {
    const wanted = byId("filter").value.trim().toLowerCase();
    let shown = 0;
    for (const [name, tile] of this.byName) {
      tile.button.hidden = !name.toLowerCase().includes(wanted);
      shown += !tile.button.hidden;
    }
    byId("wall").dataset.size = shown > 24 ? "small" : shown > 4 ? "medium" : "large";
    byId("empty").hidden = shown > 0;
    setText(byId("empty"), this.byName.size ? "No camera matches the filter." : "No cameras yet.");
  }

  failing() {
    const since = performance.now() - FAILING_MILLISECONDS;
    const sources = [...this.byName.values()].filter((tile) => tile.failedAt > since).map((tile) => tile.source);
    return sources.filter((source) => source.message && source.state === "running");
  }

  // A server that has started again may number its shots lower, if its clock was set back.
  forgetNumbers() {
    for (const tile of this.byName.values()) tile.screen.number = 0;
  }

  visibleScreens() {
    const tiles = [...this.byName.values()];
    const visible = tiles.filter(({ button }) => !button.hidden && this.inView.has(button));
    return visible.map((tile) => tile.screen);
  }
}
