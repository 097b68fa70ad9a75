// Turns a mouse or a finger on the large picture into changes of the editor's drawings.

import { edgesOf, middle } from "./outlines.js";

// How near, in CSS pixels, a pointer must be to take hold of something.
const REACH = { mouse: 10, finger: 22 };
// A pointer that moves less than this has been clicked, and not dragged.
const CLICK_PIXELS = 6;

const clamp = (value, least, most) => Math.max(least, Math.min(value, most));
const rounded = (point) => point.map((value) => +clamp(value, 0, 1).toFixed(4));
const distance = ([ax, ay], [bx, by]) => Math.hypot(bx - ax, by - ay);

function distanceToEdge([x, y], [[ax, ay], [bx, by]]) {
  const [dx, dy] = [bx - ax, by - ay];
  const along = clamp(((x - ax) * dx + (y - ay) * dy) / (dx * dx + dy * dy || 1), 0, 1);
  return distance([x, y], [ax + along * dx, ay + along * dy]);
}

// A ray from a point inside crosses an odd number of edges.
const isInside = ([x, y], points) =>
  edgesOf(points).filter(
    ([[ax, ay], [bx, by]]) => ay > y !== by > y && x < ax + ((y - ay) * (bx - ax)) / (by - ay),
  ).length % 2 === 1;

export class Pen {
  // `kind` is that of the drawing being begun, if any, and `points` its corners so far.
  constructor(screen, editor) {
    Object.assign(this, { screen, editor, kind: null, points: [], preview: [], drag: null });
    const { canvas } = screen;
    canvas.addEventListener("pointerdown", (event) => this.press(event));
    canvas.addEventListener("pointermove", (event) => event.isPrimary && this.move(event));
    canvas.addEventListener("pointerup", (event) => event.isPrimary && this.release(event));
    canvas.addEventListener("pointercancel", () => (this.drag = null));
    // Only a finger that holds something stops the page from scrolling.
    canvas.addEventListener("touchstart", (event) => this.drag && event.preventDefault(), {
      passive: false,
    });
  }

  begin(kind) {
    Object.assign(this, { kind, points: [], preview: [], drag: null });
    this.screen.canvas.style.cursor = kind ? "crosshair" : "";
    this.editor.render();
  }

  get canFinish() {
    return this.points.length >= (this.kind === "line" ? 2 : 3);
  }

  finish() {
    if (!this.canFinish) return;
    this.editor.add(this.kind, this.points);
    this.begin(null);
  }

  get outlines() {
    const points = [...this.points, ...this.preview];
    return this.kind ? [{ kind: this.kind, points, unfinished: true, movable: true }] : [];
  }

  // In fractions of the picture, which may have bars beside it.
  locate({ clientX, clientY, pointerType }) {
    const [box, area] = [this.screen.canvas.getBoundingClientRect(), this.screen.area];
    this.reach = pointerType === "mouse" ? REACH.mouse : REACH.finger;
    return [(clientX - box.left - area.left) / area.width, (clientY - box.top - area.top) / area.height];
  }

  pixels([x, y]) {
    return [x * this.screen.area.width, y * this.screen.area.height];
  }

  isNear(a, b, reach = this.reach) {
    return distance(this.pixels(a), this.pixels(b)) <= reach;
  }

  // Corners come first, then edges, then the insides of zones. Of equals, the selected drawing's.
  find(point) {
    const { drawings, selected } = this.editor;
    const [at, found] = [this.pixels(point), []];
    for (const drawing of new Set([selected, ...[...drawings].reverse()].filter(Boolean))) {
      const corners = drawing.points.map((corner) => this.pixels(corner));
      const offer = (rank, gap, part) => gap <= this.reach && found.push({ rank, gap, drawing, ...part });
      corners.forEach((place, corner) => offer(0, distance(at, place), { corner }));
      edgesOf(corners).forEach((edge, index) => {
        if (drawing === selected && drawing.kind === "zone") {
          offer(1, distance(at, middle(...edge)) * 1.5, { corner: index + 1, isNew: true });
        }
        offer(2, distanceToEdge(at, edge));
      });
      if (drawing.kind === "zone" && isInside(at, corners)) offer(3, 0);
    }
    return found.sort((a, b) => a.rank - b.rank || a.gap - b.gap)[0];
  }

  press(event) {
    if (!event.isPrimary || event.button || !this.screen.area || this.editor.isSaving) return;
    const start = this.locate(event);
    const found = this.kind ? {} : this.find(start);
    this.drag = found && { ...found, start, before: found.drawing?.points };
    if (found) this.screen.canvas.setPointerCapture(event.pointerId);
    this.editor.select(found?.drawing ?? null);
  }

  move(event) {
    if (!this.screen.area) return;
    const [point, { drag, kind }] = [this.locate(event), this];
    if (drag && !this.isNear(point, drag.start, CLICK_PIXELS)) drag.isDragged = true;
    if (kind) {
      const isWhole = drag?.isDragged && !this.points.length;
      this.preview = isWhole ? spanned(kind, rounded(drag.start), rounded(point)) : [rounded(point)];
      this.editor.render();
    } else if (drag?.isDragged) {
      this.editor.change(drag.drawing, { points: dragged(drag, point) });
    } else if (!drag) {
      const found = this.find(point);
      this.screen.canvas.style.cursor = found ? (found.rank < 2 ? "grab" : "move") : "";
    }
  }

  release(event) {
    const { drag, kind, points } = this;
    this.drag = null;
    if (!drag || !this.screen.area) return;
    if (!kind) return drag.isDragged && this.mergeCorner(drag);
    const point = rounded(this.locate(event));
    this.preview = [];
    if (drag.isDragged && !points.length && !this.isNear(point, drag.start)) {
      this.points = spanned(kind, rounded(drag.start), point);
      this.finish();
    } else if (points.length && [points[0], points.at(-1)].some((end) => this.isNear(point, end))) {
      this.finish();
    } else {
      points.push(point);
      if (kind === "line") this.finish();
    }
    this.editor.render();
  }

  // A zone's corner that is dropped on its neighbour is removed.
  mergeCorner({ drawing, corner }) {
    const { points } = drawing;
    if (corner === undefined || points.length <= 3) return;
    const neighbours = [points.at(corner - 1), points[(corner + 1) % points.length]];
    if (neighbours.some((other) => this.isNear(points[corner], other, this.reach / 2))) {
      this.editor.change(drawing, { points: points.filter((_, at) => at !== corner) });
    }
  }
}

// What one drag makes: a line, or a rectangle.
const spanned = (kind, [ax, ay], [bx, by]) =>
  kind === "line" ? [[ax, ay], [bx, by]] : [[ax, ay], [bx, ay], [bx, by], [ax, by]];

function dragged({ before, start, corner, isNew }, point) {
  if (isNew) return [...before.slice(0, corner), rounded(point), ...before.slice(corner)];
  const moves = (at) => corner === undefined || at === corner;
  // It stops at the picture's edge, and so keeps its shape.
  const shift = [0, 1].map((axis) => {
    const values = before.filter((_, at) => moves(at)).map((own) => own[axis]);
    return clamp(point[axis] - start[axis], -Math.min(...values), 1 - Math.max(...values));
  });
  return before.map(([x, y], at) => (moves(at) ? rounded([x + shift[0], y + shift[1]]) : [x, y]));
}
