// Events, stays, times and cameras' states in words.

import { shorten } from "./dom.js";

const MAX_VALUE_LENGTH = 2000;
// Shown in other ways, or of no use to a reader.
const HIDDEN_FIELDS = new Set(["source", "wall_time", "frame", "time", "event_id", "crop", "clip", "clip_seconds"]);

export function stateOf({ state, status, message }) {
  if (state === "ended" && status === "failed") return "failed";
  return state === "connecting" && message ? "not connected" : state;
}

// Its message, without what stands beside it already: its name, and that it is not connected.
export const causeOf = ({ name, message }) =>
  (message?.startsWith(`${name}: `) ? message.slice(name.length + 2) : (message ?? ""))
    .replace(/^cannot connect \((.*?)\)(?=; |$)/, "$1");

export function duration(seconds) {
  if (seconds < 9.95) return `${+seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  const parts = hours ? [[hours, "h"], [minutes, "min"]] : [[minutes, "min"], [whole % 60, "s"]];
  return parts.filter(([count]) => count).map((part) => part.join(" ")).join(" ");
}

// In the browser's time zone. The day is left out if it is today.
export function moment(wallTime, withDay = false) {
  const date = new Date(wallTime * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  const dateStyle = withDay || !isToday ? "medium" : undefined;
  return date.toLocaleString(undefined, { dateStyle, timeStyle: "medium", hourCycle: "h23" });
}

// How far into a file that has no clock.
export function position(seconds) {
  const whole = Math.floor(Math.max(0, seconds));
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  const padded = (count) => String(count).padStart(2, "0");
  return `at ${hours ? `${hours}:${padded(minutes)}` : minutes}:${padded(whole % 60)}`;
}

const text = (value) => shorten(typeof value === "string" ? value : JSON.stringify(value), MAX_VALUE_LENGTH);

const isNumber = Number.isFinite;

// A rule may emit any type with any fields, also one of these without its usual ones.
function action({ type, name, direction, dwell_seconds: stay }) {
  if (typeof name !== "string") return null;
  if (type === "cross" && ["in", "out"].includes(direction)) return `crossed ${name}, going ${direction}`;
  if (type === "enter") return `entered ${name}`;
  // An object that was inside for one frame has a stay of 0.
  if (type === "leave" && isNumber(stay)) return `left ${name} after ${stay < 0.05 ? "a moment" : duration(stay)}`;
  if (type === "linger" && isNumber(stay)) return `has stayed in ${name} for ${duration(stay)}`;
  return null;
}

// Its subject, and the rest of the sentence.
export function sentence(event) {
  const { type, label, track_id: track, speed_kmh: kmh, ...fields } = event;
  const who = [label, track != null && `#${text(track)}`].filter(Boolean).map(text).join(" ");
  const speed = isNumber(kmh) && `${type === "leave" ? "at a mean of" : "at"} ${+kmh.toFixed(kmh < 10 ? 1 : 0)} km/h`;
  const known = who && action(event);
  if (known) return [who, [known, speed].filter(Boolean).join(", ")];
  const others = Object.entries(fields)
    .filter(([key]) => !HIDDEN_FIELDS.has(key))
    .map(([key, value]) => `${key}=${text(value)}`);
  return [text(type), [who, speed, ...others].filter(Boolean).join(", ")];
}
