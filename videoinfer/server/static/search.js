// The search of the index: by words, by a picture, or for what is like a hit or an event.

import { explain, request } from "./client.js";
import { byId, counted, element, setItems, setText } from "./dom.js";
import { fetchFile, onLookUp, paint, pathOf } from "./evidence.js";
import { HitList, nameOf, placeOf } from "./hits.js";
import { inOrder } from "./tiles.js";

const PAGE_SIZE = 24;
// The server's limits.
const [MAX_HITS, MAX_PICTURE_BYTES] = [500, 20 * 2 ** 20];
const SLOW_MILLISECONDS = 1500;
const MAX_EARLIER = 20;
const PREVIEW_PIXELS = 96;
const FILTERS = ["source", "label", "start", "end", "model"];

const dialog = byId("finder");
const form = dialog.querySelector("form");
const fields = form.elements;

const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const answerOf = async (path, options) => (await request(path, options)).json();
const withQuery = (path, values) =>
  `${path}?${new URLSearchParams(Object.entries(values).filter(([, value]) => value))}`;

function fill(list, all, values) {
  const chosen = list.value;
  const known = [...new Set([...values, chosen])].filter(Boolean).sort(inOrder);
  setItems(list, ["", ...known], (value) => new Option(value || all, value));
  list.value = chosen;
}

// A query is one of { words }, { picture, title }, { hit } and { event }. The last two may have `isTimeline`.
export class Search {
  constructor() {
    Object.assign(this, { query: null, earlier: [], searching: new AbortController(), cameras: [] });
    this.list = new HitList((query) => this.follow(query));
    this.showChoices({ sources: [], labels: [], models: [] });
    onLookUp((query) => this.follow(query));
    byId("search-box").addEventListener("submit", (event) => {
      event.preventDefault();
      const words = event.target.elements.q.value.trim();
      event.target.reset();
      if (words) this.follow({ words });
      else this.open();
    });
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      const words = fields.q.value.trim();
      if (words && words !== this.query?.words) this.begin({ words });
      else this.run(words || !this.query?.words ? this.query : null);
    });
    for (const name of FILTERS) fields[name].addEventListener("change", () => form.requestSubmit());
    byId("choose-picture").addEventListener("click", () => fields.picture.click());
    fields.picture.addEventListener("change", () => {
      this.usePicture(fields.picture.files);
      fields.picture.value = "";
    });
    dialog.addEventListener("paste", (event) => {
      // Word processors add a picture of the text that is copied.
      const isText = ["text/plain", "text/html"].every((type) => event.clipboardData.types.includes(type));
      if (!isText && this.usePicture(event.clipboardData.files)) event.preventDefault();
    });
    dialog.addEventListener("dragover", (event) => event.preventDefault());
    dialog.addEventListener("drop", (event) => {
      // A link that is dropped would take the page's place.
      if (this.usePicture(event.dataTransfer.files) || event.target !== fields.q) event.preventDefault();
    });
    dialog.addEventListener("close", () => dialog.open || this.searching.abort());
    byId("more-hits").addEventListener("click", async () => {
      const shown = this.top;
      await this.load(Math.min(2 * shown, MAX_HITS));
      byId("hits").children[shown]?.firstChild.focus();
    });
    byId("back").addEventListener("click", () => this.goBack());
  }

  update({ sources, time, has_index: hasIndex, is_indexing: isIndexing }) {
    this.list.time = time;
    this.cameras = sources.map(({ name }) => name);
    const isOn = hasIndex || isIndexing;
    byId("search-box").hidden = !isOn;
    byId("search-off").hidden = isOn;
    byId("unindexed-note").hidden = isIndexing;
    document.body.classList.toggle("searchable", isOn);
  }

  showChoices({ sources, labels, models }) {
    fill(fields.source, "All cameras", [...sources, ...this.cameras]);
    fill(fields.label, "All classes", labels);
    fill(fields.model, "Automatic", models);
    fields.model.parentElement.hidden = models.length < 2;
    this.isEmpty = !models.length;
  }

  open() {
    if (dialog.open) return;
    dialog.showModal();
    this.run(this.query);
  }

  // From outside the form, whose filters were set for something else.
  follow(query) {
    this.remember();
    for (const name of FILTERS) if (name !== "model") fields[name].value = "";
    if (!dialog.open) dialog.showModal();
    this.run(query);
    // The button that was pressed has gone, and the field would bring up a phone's keyboard.
    if (!query.words) byId(query.hit ? "subject" : "finder-title").focus();
  }

  begin(query) {
    this.remember();
    this.run(query);
  }

  remember() {
    if (this.query) this.earlier = [...this.earlier, [this.query, this.filters]].slice(-MAX_EARLIER);
  }

  goBack() {
    const [query, filters] = this.earlier.pop();
    for (const name of FILTERS) fields[name].value = filters[name];
    this.run(query);
    if (!this.earlier.length) byId("finder-title").focus();
  }

  usePicture([picture]) {
    if (picture) this.begin({ picture, title: picture.name });
    return Boolean(picture);
  }

  run(query) {
    this.searching.abort();
    this.searching = new AbortController();
    this.filters = Object.fromEntries(FILTERS.map((name) => [name, fields[name].value]));
    this.query = query;
    fields.q.value = query?.words ?? "";
    byId("back").hidden = !this.earlier.length;
    byId("hit-filters").hidden = Boolean(query?.isTimeline);
    byId("more-hits").hidden = true;
    this.list.show([]);
    this.showSubject();
    this.load(PAGE_SIZE);
  }

  // What the hits are compared with, unless that is words.
  showSubject() {
    const [{ signal }, { hit, picture, title, isTimeline }] = [this.searching, this.query ?? {}];
    byId("subject").hidden = !(hit || picture);
    if (!(hit || picture)) return;
    const canvas = element("canvas", "thumbnail");
    const heading = [isTimeline ? "Appearances of " : "Like ", element("b", "", hit ? nameOf(hit) : title)];
    const place = hit ? [element("span", "quiet", placeOf(hit))] : [];
    byId("subject").replaceChildren(canvas, element("span", "words", element("span", "", ...heading), ...place));
    const image = picture ? Promise.resolve(picture) : fetchFile(hit.thumbnail, signal);
    image.then((blob) => paint(canvas, blob, PREVIEW_PIXELS)).catch(() => canvas.remove());
  }

  report(note, errorText = "") {
    setText(byId("finder-note"), note);
    setText(byId("finder-warning"), "");
    setText(byId("finder-error"), errorText);
  }

  async load(top) {
    const { signal } = this.searching;
    const slow = "Still searching. The first search loads its model, which takes a while.";
    const timer = setTimeout(() => signal.aborted || !this.query || this.report(slow), SLOW_MILLISECONDS);
    byId("more-hits").disabled = true;
    this.report(this.query ? "Searching…" : "");
    try {
      const contents = await answerOf("wall/index", { signal });
      signal.throwIfAborted();
      this.showChoices(contents);
      if (this.query?.event) await this.lookUpEvent(signal);
      const { hits = [], notes = [] } = this.query ? await this.find(top, signal) : {};
      signal.throwIfAborted();
      this.top = top;
      this.list.show(hits, this.query ?? {});
      byId("more-hits").hidden = this.query?.isTimeline || hits.length < top || top === MAX_HITS;
      this.report(this.outcome(hits));
      setText(byId("finder-warning"), notes.map(capitalized).join("\n"));
    } catch (error) {
      if (!signal.aborted) this.report("", capitalized(explain(error)));
    } finally {
      clearTimeout(timer);
      if (!signal.aborted) byId("more-hits").disabled = false;
    }
  }

  // Its entry takes its place, or if it has none, its picture.
  async lookUpEvent(signal) {
    const { event, isTimeline } = this.query;
    const track = new URLSearchParams({ source: event.source, track_id: event.track_id, wall_time: event.wall_time });
    const isTracked = Number.isInteger(event.track_id);
    const absent = (error) => (error.status === 404 ? null : Promise.reject(error));
    const hit = isTracked && (await answerOf(`search/entry?${track}`, { signal }).catch(absent));
    const crop = !hit && !isTimeline && pathOf(event, "crop");
    const picture = crop && (await fetchFile(crop, signal).catch(absent));
    signal.throwIfAborted();
    if (!(hit || picture)) throw new Error("Its object is not in the index. If it is new, search again in a moment.");
    this.query = hit ? { hit, isTimeline } : { picture, title: "the event's picture" };
    this.showSubject();
  }

  async find(top, signal) {
    const { words, hit, picture, isTimeline } = this.query;
    if (isTimeline) return answerOf(withQuery("search/appearances", { id: hit.id }), { signal });
    const [start, end] = ["start", "end"].map((name) => new Date(this.filters[name]));
    // A field that is half filled has no value, and would be passed over.
    if (!form.checkValidity()) throw new Error("Give a whole date and time, or none.");
    if (end <= start) throw new Error("“Until” must be later than “From”.");
    if (picture?.size > MAX_PICTURE_BYTES) throw new Error("The picture may have at most 20 MiB.");
    const path = withQuery("search", { ...this.filters, start: start.toJSON(), end: end.toJSON(), q: words, like: hit?.id, top });
    const answer = answerOf(path, { signal, ...(picture && { method: "POST", body: picture }) });
    const reworded = (error) => (error.status === 415 ? new Error("Choose a JPEG, PNG or WebP picture.") : error);
    return answer.catch((error) => Promise.reject(reworded(error)));
  }

  outcome(hits) {
    if (!hits.length && this.isEmpty) return "Nothing has been indexed yet.";
    if (!this.query) return "Describe what to find, or choose, paste or drop a picture of it.";
    if (this.query.isTimeline) {
      if (hits.length < 2) return "No other appearance was found. “Find similar” gives the nearest matches.";
      return `${hits.length} appearances, the earliest first. They are matched by their looks, so check them.`;
    }
    if (hits.length === this.top) return `The best ${hits.length} hits.`;
    if (hits.length) return `${counted(hits.length, "hit")}, the best first.`;
    const isFiltered = FILTERS.some((name) => this.filters[name]);
    return `Nothing matches${this.query.words ? ` “${this.query.words}”` : ""}${isFiltered ? " with these filters" : ""}.`;
  }
}
