// One event with its picture and clip. Both are fetched, since only then can the token be a header.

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
let neighbours = [];

export const pathOf = (event, field) => (typeof event[field] === "string" ? event[field] : null);

export function described(event) {
  const [subject, rest] = sentence(event);
  return [element("b", "", subject), ` ${rest}`];
}

const filePath = (path) => `files/${path.split("/").map(encodeURIComponent).join("/")}`;
export const fetchFile = async (path, signal) => (await request(filePath(path), { signal })).blob();

export async function paint(target, jpeg, maxSide = Infinity) {
  const bitmap = await createImageBitmap(jpeg);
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
async function showClip(path, signal, event, serverTime) {
  setText(byId("clip-note"), "Loading the clip…");
  const start = Math.max(0, (Number(event.clip_seconds) || 0) - LEAD_SECONDS);
  // A clip that events share may be a minute long.
  byId("replay").onclick = () => {
    video.currentTime = start;
    video.play().catch(() => {});
  };
  let loaded = await loadClip(path, signal, start, true);
  let [size, isGrowing] = [loaded, true];
  while (isGrowing || serverTime() - event.wall_time < SHARING_SECONDS) {
    await new Promise((resolve) => setTimeout(resolve, CHECK_MILLISECONDS));
    const { headers } = await request(filePath(path), { method: "HEAD", signal });
    const before = size;
    size = Number(headers.get("content-length"));
    isGrowing = size > before;
    const hasRunOut = video.ended || Boolean(video.error);
    if (size > loaded && (hasRunOut || !isGrowing)) {
      const resume = video.currentTime || start;
      loaded = await loadClip(path, signal, resume, hasRunOut || !video.paused);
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
  const [clip, crop] = [pathOf(event, "clip"), pathOf(event, "crop")];
  if (clip) return crop ? "" : "It has no picture: its object was out of view, or the script has no stream:crops() for it.";
  return `No ${crop ? "clip" : "clip or picture"} was saved. To get them, start the server with --clips and --out.`;
}

// `events` is the list that it was chosen from, the newest first.
export function openEvent(event, events, serverTime) {
  clear();
  const { signal } = (loading = new AbortController());
  const at = events.indexOf(event);
  neighbours = [events[at - 1], events[at + 1]].map((other) => other && (() => openEvent(other, events, serverTime)));
  ["newer", "older"].forEach((id, side) => (byId(id).disabled = !neighbours[side]));
  byId("evidence-title").replaceChildren(...described(event));
  setText(byId("evidence-place"), `${event.source} · ${moment(event.wall_time, true)}`);
  const kinds = [["clip", "clip", showClip], ["crop", "picture", showCrop]];
  for (const [field, noun, show] of kinds.filter(([field]) => pathOf(event, field))) {
    show(event[field], signal, event, serverTime).catch((error) => {
      const cause = error.status === 404 ? "is no longer on the disk." : `cannot be fetched. ${explain(error)}`;
      if (!signal.aborted) setText(byId(`${field}-note`), `The ${noun} ${cause}`);
    });
  }
  setText(byId("unsaved-note"), advice(event));
  if (!dialog.open) dialog.showModal();
}

video.addEventListener("error", () => video.hasAttribute("src") && cannotPlay());
dialog.addEventListener("close", () => dialog.open || clear());
["newer", "older"].forEach((id, side) => byId(id).addEventListener("click", () => neighbours[side]()));
