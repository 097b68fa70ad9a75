// Draws lines and zones with their totals. An outline is a drawing with its `totals`, and in the
// editor perhaps `selected`, `movable` or `unfinished`.

import { number, shorten } from "./dom.js";

const COLOURS = { line: "#ffe14d", zone: "#4de1ff" };
const DARK = "#0b0d10";
const MAX_NAME_LENGTH = 24;

export const outlinesOf = (source) =>
  (source.geometry ?? []).map((drawing) => ({ ...drawing, totals: source[`${drawing.kind}s`]?.[drawing.name] }));

export function totalsText({ kind, totals }) {
  if (!totals) return "";
  if (kind === "line") return `${number(totals.in)} in, ${number(totals.out)} out`;
  return `${number(totals.occupancy)} inside, ${number(totals.entered)} entered`;
}

export const middle = ([ax, ay], [bx, by]) => [(ax + bx) / 2, (ay + by) / 2];
export const edgesOf = (points) => points.map((point, at) => [point, points[(at + 1) % points.length]]);

// Towards `in`: the right of someone who walks from the first point to the second.
function inwards([[ax, ay], [bx, by]]) {
  const length = Math.hypot(bx - ax, by - ay) || 1;
  return [(ay - by) / length, (bx - ax) / length];
}

// The dark rim keeps it visible on a bright picture.
function stroke(context, path, colour, width) {
  for (const [strokeStyle, lineWidth] of [[`${DARK}90`, width + 2], [colour, width]]) {
    Object.assign(context, { strokeStyle, lineWidth }).stroke(path);
  }
}

function trace(points, path = new Path2D()) {
  points.forEach((point, at) => (at ? path.lineTo(...point) : path.moveTo(...point)));
  return path;
}

function addArrow(path, ends, length) {
  const [[x, y], [dx, dy]] = [middle(...ends), inwards(ends)];
  const at = (along, across) => [
    x + (dx * along - dy * across) * length,
    y + (dy * along + dx * across) * length,
  ];
  trace([at(0, 0), at(1, 0)], path);
  trace([at(0.65, 0.28), at(1, 0), at(0.65, -0.28)], path);
}

function drawHandles(context, points, radius, colour) {
  for (const [x, y] of points) {
    const path = new Path2D();
    path.arc(x, y, radius, 0, 2 * Math.PI);
    Object.assign(context, { fillStyle: colour, strokeStyle: DARK, lineWidth: 1.5 });
    context.fill(path);
    context.stroke(path);
  }
}

function drawOutline(context, outline, points, isSmall) {
  const colour = COLOURS[outline.kind];
  const path = trace(points);
  if (outline.kind === "line" && points.length === 2) addArrow(path, points, isSmall ? 11 : 22);
  if (outline.kind === "zone") {
    if (!outline.unfinished) path.closePath();
    context.fillStyle = colour + (outline.selected ? "40" : "22");
    context.fill(path);
  }
  stroke(context, path, colour, isSmall ? 1.25 : outline.selected ? 3 : 2);
}

function labelOf(outline, isSmall) {
  const { name, kind, totals } = outline;
  if (isSmall) return totals ? (kind === "line" ? totalsText(outline) : `${totals.occupancy} inside`) : "";
  // The totals must not be what a long name pushes out.
  return [shorten(name, MAX_NAME_LENGTH), totalsText(outline)].filter(Boolean).join(": ");
}

// A zone's label lies above it, a steep line's below its end, and a flat line's behind its arrow.
function labelCentre(kind, points, width, height) {
  const [xs, ys] = [0, 1].map((axis) => points.map((point) => point[axis]));
  const gap = height / 2 + 8;
  if (kind === "zone") return [(Math.min(...xs) + Math.max(...xs)) / 2, Math.min(...ys) - gap];
  const [[x, y], [dx, dy]] = [middle(...points), inwards(points)];
  if (Math.abs(dx) > 0.5) return [xs[ys.indexOf(Math.max(...ys))], Math.max(...ys) + gap];
  const away = (Math.abs(dx) * width + Math.abs(dy) * height) / 2 + 5;
  return [x - dx * away, y - dy * away];
}

// The context's origin is the picture's corner. Labels may also use the bars beside the picture.
export function drawOutlines(context, outlines, { left, top, width, height }) {
  const [fullWidth, fullHeight] = [width + 2 * left, height + 2 * top];
  const isSmall = fullWidth < 240;
  const placed = outlines.map((own) => [own, own.points.map(([x, y]) => [x * width, y * height])]);
  context.lineJoin = context.lineCap = "round";
  for (const [outline, points] of placed) drawOutline(context, outline, points, isSmall);

  const tall = isSmall ? 12 : fullWidth < 600 ? 15 : 18;
  const taken = [];
  context.font = `${tall - (isSmall ? 3 : 5)}px system-ui, sans-serif`;
  context.textBaseline = "middle";
  for (const [outline, points] of placed) {
    const text = !outline.unfinished && labelOf(outline, isSmall);
    if (!text) continue;
    const wide = Math.min(context.measureText(text).width + 8, fullWidth);
    const centre = labelCentre(outline.kind, points, wide, tall);
    const x = Math.max(-left, Math.min(centre[0] - wide / 2, width + left - wide));
    const rows = [0, 1, -1, 2, -2, 3, -3].map((row) =>
      Math.max(-top, Math.min(centre[1] - tall / 2 + row * (tall + 1), fullHeight - top - tall)),
    );
    const isFree = (y) =>
      taken.every((own) => Math.abs(own.y - y) >= tall || x >= own.x + own.wide || own.x >= x + wide);
    const y = rows.find(isFree) ?? rows[0];
    taken.push({ x, y, wide });
    context.fillStyle = `${DARK}d0`;
    context.fillRect(x, y, wide, tall);
    context.fillStyle = COLOURS[outline.kind];
    context.fillText(text, x + 4, y + tall / 2 + 0.5, wide - 8);
  }

  // Last, so that no label hides one.
  for (const [{ kind, selected, movable }, points] of placed) {
    if (selected && kind === "zone") {
      drawHandles(context, edgesOf(points).map((edge) => middle(...edge)), 3.5, COLOURS.zone);
    }
    if (movable) drawHandles(context, points, selected ? 7 : 5, "#fff");
  }
}
