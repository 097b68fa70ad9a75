// One event with its picture and clip. Both are fetched, since only then can the token be a header.

import { explain, request } from "./client.js";
import { byId, element, setText } from "./dom.js";
import { moment, sentence } from "./words.js";

const LEAD_SECONDS = 2;
const RETRY_MILLISECONDS = 1500;
// For so long after its event, a clip that is missing may yet come.
const WRITING_SECONDS = 600;

const dialog = byId("evidence");
const [video, canvas] = ["video", "canvas"].map((tag) => dialog.querySelector(tag));
let loading = new AbortController();
let neighbours = [];

export const pathOf = (event, field) => (typeof event[field] === "string" ? event[field] : null);

export function described(event) {
  const [subject, rest] = sentence(event);
  return [element("b", "", subject), ` ${rest}`];
}

export async function fetchFile(path, signal) {
  const encoded = path.split("/").map(encodeURIComponent).join("/");
  return (await request(`files/${encoded}`, { signal })).blob();
}

export async function paint(target, jpeg, maxSide = Infinity) {
  const bitmap = await createImageBitmap(jpeg);
  const scale = Math.min(1, maxSide / Math.max(bitmap.width, bitmap.height));
  [target.width, target.height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  target.getContext("2d").drawImage(bitmap, 0, 0, target.width, target.height);
  bitmap.close();
}

function offer(field, path, blob) {
  const [href, download] = [URL.createObjectURL(blob), path.replaceAll("/", "-")];
  Object.assign(byId(`${field}-download`), { href, download, hidden: false });
  return href;
}

function clear() {
  loading.abort();
  video.removeAttribute("src");
  video.load();
  video.hidden = canvas.hidden = true;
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

async function showClip(path, signal, event, serverTime) {
  const note = byId("clip-note");
  setText(note, "Loading the clip…");
  let blob;
  while (!blob) {
    blob = await fetchFile(path, signal).catch(async (error) => {
      if (error.status !== 404 || serverTime() - event.wall_time > WRITING_SECONDS) throw error;
      setText(note, "The clip is still being written, or has been deleted. It will play here if it comes.");
      await new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));
    });
  }
  signal.throwIfAborted();
  setText(note, "");
  video.onloadedmetadata = () => {
    if (!video.videoWidth) return cannotPlay();
    const start = (Number(event.clip_seconds) || 0) - LEAD_SECONDS;
    video.currentTime = Math.max(0, Math.min(start, video.duration - LEAD_SECONDS));
  };
  Object.assign(video, { hidden: false, src: offer("clip", path, blob) });
}

function cannotPlay() {
  video.hidden = true;
  setText(byId("clip-note"), "This browser cannot play the clip, which is in the camera's own codec. Download it, and open it in a video player.");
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
      const cause = error.status === 404 ? "is no longer on the disk." : `cannot be shown: ${explain(error)}`;
      if (!signal.aborted) setText(byId(`${field}-note`), `The ${noun} ${cause}`);
    });
  }
  const missing = kinds.filter(([field]) => !pathOf(event, field));
  const nouns = missing.map(([, noun]) => noun).join(" or ");
  const verbs = missing.map(([field]) => `stream:${field}s()`).join(" and ");
  const advice = `No ${nouns} was saved for this event. To get them, start the server with --clips and --out, or add ${verbs} to its script.`;
  setText(byId("unsaved-note"), missing.length ? advice : "");
  if (!dialog.open) dialog.showModal();
}

video.addEventListener("error", () => video.hasAttribute("src") && cannotPlay());
dialog.addEventListener("close", () => dialog.open || clear());
["newer", "older"].forEach((id, side) => byId(id).addEventListener("click", () => neighbours[side]()));
