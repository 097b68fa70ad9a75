// One event or hit with its picture and clip. Both are fetched, so that the token can be a header.

import { explain, request } from "./client.js";
import { byId, element, setText } from "./dom.js";
import { moment, sentence } from "./words.js";

const LEAD_SECONDS = 2;
const CHECK_MILLISECONDS = 1200;
// For so long after its event, a clip that has stopped growing may go on, for a later event.
const SHARING_SECONDS = 90;

const dialog = byId("evidence");
const [video, canvas] = ["video", "canvas"].map((tag) => dialog.querySelector(tag));
let loading = new AbortController();
let lookUp = null;

export const pathOf = (event, field) => (typeof event[field] === "string" ? event[field] : null);

export function described(event) {
  const [subject, rest] = sentence(event);
  return [element("b", "", subject), ` ${rest}`];
}

const filePath = (path) => `files/${path.split("/").map(encodeURIComponent).join("/")}`;
export const fetchFile = async (path, signal) => (await request(filePath(path), { signal })).blob();

export async function paint(target, image, maxSide = Infinity) {
  const bitmap = await createImageBitmap(image);
  const scale = Math.min(1, maxSide / Math.max(bitmap.width, bitmap.height));
  [target.width, target.height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  target.getContext("2d").drawImage(bitmap, 0, 0, target.width, target.height);
  bitmap.close();
}

function offer(field, path, blob) {
  URL.revokeObjectURL(byId(`${field}-download`).href);
  const [href, download] = [URL.createObjectURL(blob), path.replaceAll("/", "-")];
  Object.assign(byId(`${field}-download`), { href, download, hidden: false });
  return href;
}

function clear() {
  loading.abort();
  video.removeAttribute("src");
  video.load();
  video.hidden = canvas.hidden = true;
  setText(byId("growing-note"), "");
  for (const field of ["clip", "crop"]) {
    URL.revokeObjectURL(byId(`${field}-download`).href);
    byId(`${field}-download`).hidden = true;
    setText(byId(`${field}-note`), "");
  }
}

async function showCrop(path, signal) {
  const blob = await fetchFile(path, signal);
  await paint(canvas, blob);
  signal.throwIfAborted();
  canvas.hidden = false;
  offer("crop", path, blob);
}

// For an event with no crop, such as the `leave` of an object that is out of view. It has a player
// of its own, so that the clip need not wait. A clip that cannot be played has its own note.
function showFrame(seconds, signal) {
  const player = Object.assign(element("video"), { muted: true, src: video.src, currentTime: seconds });
  player.onseeked = () => signal.aborted || paint(canvas, player).then(() => (canvas.hidden = signal.aborted));
  signal.addEventListener("abort", () => (player.src = ""));
}

// Gives its size.
async function loadClip(path, signal, startSeconds, autoplay) {
  const blob = await fetchFile(path, signal);
  signal.throwIfAborted();
  setText(byId("clip-note"), "");
  video.onloadedmetadata = () => (video.videoWidth ? (video.currentTime = startSeconds) : cannotPlay());
  Object.assign(video, { hidden: false, autoplay, src: offer("clip", path, blob) });
  return blob.size;
}

// A clip that is still being written is loaded again when it has played to its end, or is complete.
async function showClip(path, signal, event, serverTime, needsFrame) {
  setText(byId("clip-note"), "Loading the clip…");
  const seconds = Number(event.clip_seconds) || 0;
  const start = Math.max(0, seconds - LEAD_SECONDS);
  // A clip that events share may be a minute long.
  byId("replay").onclick = () => {
    video.currentTime = start;
    video.play().catch(() => {});
  };
  const load = async (from, autoplay) => {
    const size = await loadClip(path, signal, from, autoplay);
    if (needsFrame) showFrame(seconds, signal);
    return size;
  };
  let loaded = await load(start, true);
  let [size, isGrowing] = [loaded, true];
  while (isGrowing || serverTime() - event.wall_time < SHARING_SECONDS) {
    await new Promise((resolve) => setTimeout(resolve, CHECK_MILLISECONDS));
    const { headers } = await request(filePath(path), { method: "HEAD", signal });
    const before = size;
    size = Number(headers.get("content-length"));
    isGrowing = size > before;
    const hasRunOut = video.ended || Boolean(video.error);
    if (size > loaded && (hasRunOut || !isGrowing)) {
      loaded = await load(video.currentTime || start, hasRunOut || !video.paused);
    }
    setText(byId("growing-note"), isGrowing ? "The clip is still being written." : "");
  }
}

function cannotPlay() {
  video.hidden = true;
  setText(
    byId("clip-note"),
    "This browser cannot play the clip, which has the camera's own codec. Download it for a video player. " +
      "With stream:clips { encode = true }, new clips are H.264.",
  );
}

function advice(event) {
  if (pathOf(event, "clip")) return "";
  const missing = pathOf(event, "crop") ? "clip" : "clip or picture";
  return `No ${missing} was saved. To get them, start the server with --clips and --out.`;
}

function reportMissing(field, noun, signal) {
  return (error) => {
    const cause = error.status === 404 ? "is no longer on the disk." : `cannot be fetched. ${explain(error)}`;
    if (!signal.aborted) setText(byId(`${field}-note`), `The ${noun} ${cause}`);
  };
}

// `findEvent` gives the event whose clip is played, if any. Each of `neighbours` is a button's name
// and what it does. `subject` is the query for what is like it.
export function openEvidence({ title, place, picture, findEvent, neighbours, subject, isTracked, serverTime, note = "" }) {
  clear();
  const { signal } = (loading = new AbortController());
  neighbours.forEach(([textContent, onclick], side) => {
    const step = byId(["newer", "older"][side]);
    // Or the keyboard's place would be lost with it.
    if (!onclick && document.activeElement === step) dialog.querySelector("[data-close]").focus();
    Object.assign(step, { textContent, onclick, disabled: !onclick });
  });
  const lookingUp = (isTimeline) => () => {
    dialog.close();
    lookUp({ ...subject, isTimeline });
  };
  Object.assign(byId("similar"), { onclick: lookingUp(false), hidden: !(isTracked || picture) });
  Object.assign(byId("appearances"), { onclick: lookingUp(true), hidden: !isTracked });
  byId("evidence-title").replaceChildren(...title);
  setText(byId("evidence-place"), place);
  setText(byId("unsaved-note"), note);
  if (picture) showCrop(picture, signal).catch(reportMissing("crop", "picture", signal));
  const play = (event) => {
    signal.throwIfAborted();
    return event && pathOf(event, "clip") && showClip(event.clip, signal, event, serverTime, !picture);
  };
  findEvent(signal).then(play).catch(reportMissing("clip", "clip", signal));
  if (!dialog.open) dialog.showModal();
}

// `events` is the list that it was chosen from, the newest first.
export function openEvent(event, events, serverTime) {
  const at = events.indexOf(event);
  const opening = (other) => (other ? () => openEvent(other, events, serverTime) : null);
  openEvidence({
    title: described(event),
    place: `${event.source} · ${moment(event.wall_time, true)}`,
    picture: pathOf(event, "crop"),
    findEvent: async () => event,
    neighbours: [["Newer", opening(events[at - 1])], ["Older", opening(events[at + 1])]],
    subject: { event },
    isTracked: Number.isInteger(event.track_id),
    serverTime,
    note: advice(event),
  });
}

// `act` is given the query that "Find similar" or "Appearances" asks for.
export function onLookUp(act) {
  lookUp = act;
}

video.addEventListener("error", () => video.hasAttribute("src") && cannotPlay());
dialog.addEventListener("close", () => dialog.open || clear());
