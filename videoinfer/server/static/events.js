// The latest events beside the wall, and the search for past ones.

import { explain, request } from "./client.js";
import { button, byId, element, setText } from "./dom.js";
import { described, fetchFile, openEvent, paint, pathOf } from "./evidence.js";
import { inOrder } from "./tiles.js";
import { moment } from "./words.js";

const MAX_RECENT = 100;
const AIMING_MILLISECONDS = 2000;
const PAGE_SIZE = 30;
const THUMBNAIL_PIXELS = 128;
// No name or type is a line break.
const OTHER = "\n";

const dialog = byId("history");
const form = dialog.querySelector("form");

// A list of the known values, and a field for any other, such as a camera that has been removed.
class Choice {
  constructor(name, all, known = []) {
    Object.assign(this, { all, known: new Set(known) });
    [this.list, this.field] = [form.elements[name], form.elements[`other-${name}`]];
    this.list.addEventListener("change", () => {
      this.field.hidden = this.list.value !== OTHER;
      this.field.focus();
    });
  }

  get value() {
    return this.list.value === OTHER ? this.field.value.trim() : this.list.value;
  }

  fill(chosen = this.list.value) {
    const options = [...this.known].sort(inOrder).map((value) => new Option(value, value));
    this.list.replaceChildren(new Option(this.all, ""), ...options, new Option("Other…", OTHER));
    this.list.value = chosen;
    this.field.hidden = chosen !== OTHER;
  }
}

export class Events {
  constructor() {
    Object.assign(this, { recent: [], waiting: [], found: [], searching: new AbortController(), time: 0 });
    this.source = new Choice("source", "All cameras");
    this.type = new Choice("type", "All types", ["cross", "enter", "leave", "linger"]);
    form.addEventListener("change", () => this.search());
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.search();
    });
    byId("events").addEventListener("pointermove", () => (this.aimedAt = performance.now()));
    byId("more").addEventListener("click", () => this.load());
    dialog.addEventListener("close", () => dialog.open || this.searching.abort());
  }

  row(event, events) {
    this.source.known.add(event.source);
    this.type.known.add(String(event.type));
    const saved = pathOf(event, "clip") ? " · clip" : pathOf(event, "crop") ? " · picture" : "";
    const place = [element("span", "", event.source + saved), element("time", "", moment(event.wall_time))];
    const words = [element("span", "", ...described(event)), element("span", "quiet place", ...place)];
    const open = () => openEvent(event, [...new Set([...events, event])], () => this.time);
    return element("li", "", button(element("span", "words", ...words), open, "event"));
  }

  update({ sources, time, has_folder: hasFolder }, fresh) {
    this.time = time;
    byId("unkept-note").hidden = hasFolder;
    for (const { name } of sources) this.source.known.add(name);
    const list = byId("events");
    this.waiting = [...this.waiting, ...fresh].slice(-MAX_RECENT);
    // Rows stand still while a pointer moves over them, so that the one aimed at is opened.
    if (performance.now() - this.aimedAt < AIMING_MILLISECONDS) return;
    for (const { source, wall_time: wallTime, event } of this.waiting.splice(0)) {
      this.recent.unshift({ ...event, source, wall_time: wallTime });
      list.prepend(this.row(this.recent[0], this.recent));
    }
    this.recent.splice(MAX_RECENT);
    while (list.children.length > MAX_RECENT) list.lastChild.remove();
    byId("no-events").hidden = list.children.length > 0;
  }

  // Without a camera's name, the last choice stays.
  open(name) {
    this.source.fill(name);
    this.type.fill();
    dialog.showModal();
    this.search();
  }

  search() {
    this.searching.abort();
    Object.assign(this, { searching: new AbortController(), found: [], cursor: null });
    const [start, end] = ["start", "end"].map((name) => new Date(form.elements[name].value) / 1000);
    this.query = { source: this.source.value, type: this.type.value, start, end };
    byId("found").replaceChildren();
    byId("more").hidden = true;
    // A field that is half filled has no value, and would be passed over.
    if (!form.checkValidity()) this.report("", "Give a whole date and time, or none.");
    else if (end <= start) this.report("", "“Until” must be later than “From”.");
    else this.load();
  }

  report(note, errorText = "") {
    setText(byId("history-note"), note);
    setText(byId("history-error"), errorText);
  }

  async load() {
    const [{ signal }, thumbnails] = [this.searching, []];
    byId("more").disabled = true;
    this.report("Searching…");
    try {
      const wanted = { ...this.query, limit: PAGE_SIZE, cursor: this.cursor };
      const query = new URLSearchParams(Object.entries(wanted).filter(([, value]) => value));
      const { events, next, indexing } = await (await request(`events?${query}`, { signal })).json();
      signal.throwIfAborted();
      for (const event of events) {
        const [row, canvas] = [this.row(event, this.found), element("canvas", "thumbnail")];
        if (pathOf(event, "crop")) thumbnails.push([canvas, event.crop]);
        row.firstChild.prepend(pathOf(event, "crop") ? canvas : element("span", "thumbnail"));
        byId("found").append(row);
      }
      this.found.push(...events);
      this.cursor = next;
      const note = this.found.length ? "" : "No event matches.";
      this.report(indexing ? "Older events are still being indexed. Search again in a while." : note);
    } catch (error) {
      if (signal.aborted) return;
      this.report("", explain(error));
    }
    Object.assign(byId("more"), { disabled: false, hidden: !this.cursor });
    // One at a time, so that they leave the browser's few connections to the rest of the page.
    for (const [canvas, path] of thumbnails) {
      const painting = fetchFile(path, signal).then((jpeg) => paint(canvas, jpeg, THUMBNAIL_PIXELS));
      // The event's own view says why a picture is missing.
      await painting.catch(() => {});
    }
  }
}
