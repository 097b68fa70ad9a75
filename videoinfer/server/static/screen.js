// A canvas that shows one source's latest picture, with that very frame's objects over it, and its
// lines and zones.

import { request } from "./client.js";
import { element, setItems, shorten } from "./dom.js";
import { drawOutlines } from "./outlines.js";
import { causeOf, stateOf } from "./words.js";

const COLOURS = ["#5fd4a0", "#ffc857", "#6cb6ff", "#ff8f9e", "#c7a2ff", "#5ad7e0", "#ffa066", "#c3e06a"];
// COCO's seventeen keypoints, as chains of joints.
const LIMBS = [[3, 1, 0, 2, 4], [9, 7, 5, 6, 8, 10], [5, 11, 13, 15], [6, 12, 14, 16], [11, 12]];
const MIN_KEYPOINT_SCORE = 0.5;

export class Screen {
  // `onShape` is called when the picture's size is first known, or changes.
  constructor(frame, onShape = null) {
    this.onShape = onShape;
    [this.canvas, this.cover] = frame.children;
    this.show(null);
    this.resizing = new ResizeObserver(() => this.draw());
    this.resizing.observe(this.canvas);
  }

  // `number` rises with each shot that the server makes.
  show(name) {
    this.name = name;
    this.number = 0;
    this.bitmap?.close();
    this.bitmap = this.record = this.area = null;
    this.outlines = [];
    this.draw();
  }

  close() {
    this.resizing.disconnect();
    this.show(null);
  }

  // The cover says why there is no live picture.
  setSource(source) {
    this.source = source;
    const running = this.bitmap ? [] : ["waiting for a picture"];
    const lines = source.state === "running" ? running : [stateOf(source), causeOf(source)];
    setItems(this.cover, lines.filter(Boolean), (line, at) => element(at ? "small" : "b", "", line));
  }

  setOutlines(outlines) {
    const isNew = JSON.stringify(outlines) !== JSON.stringify(this.outlines);
    this.outlines = outlines;
    if (isNew) this.draw();
  }

  async receive({ number, record }, jpeg) {
    const bitmap = await createImageBitmap(jpeg);
    if (record.source !== this.name) return bitmap.close();
    this.bitmap?.close();
    const isReshaped = record.width !== this.record?.width || record.height !== this.record?.height;
    Object.assign(this, { number, record, bitmap });
    this.setSource(this.source);
    this.draw();
    if (isReshaped) this.onShape?.();
  }

  draw() {
    const { canvas, record, bitmap } = this;
    if (!bitmap) return void (canvas.width = 0);
    const [width, height] = [canvas.clientWidth, canvas.clientHeight];
    canvas.width = Math.round(width * devicePixelRatio);
    canvas.height = Math.round(height * devicePixelRatio);
    const context = canvas.getContext("2d");
    const scale = Math.min(width / record.width, height / record.height);
    const size = [record.width * scale, record.height * scale];
    context.scale(devicePixelRatio, devicePixelRatio);
    const [left, top] = [Math.round((width - size[0]) / 2), Math.round((height - size[1]) / 2)];
    // Where the picture lies on the canvas, in CSS pixels.
    this.area = { left, top, width: size[0], height: size[1] };
    context.translate(left, top);
    context.imageSmoothingQuality = "high";
    context.drawImage(bitmap, 0, 0, ...size);
    context.lineWidth = width < 400 ? 1 : 2;
    for (const object of record.objects) drawShape(context, object, scale);
    for (const object of record.objects) {
      const [left, top, right] = object.box.map((value) => value * scale);
      // On a small tile, the labels of small objects would hide the picture.
      if (width < 300 && right - left < 40) continue;
      drawLabel(context, describe(object, width > 700), colourOf(object), left, top, size[0], width);
    }
    const remarks = [record.error, ...answers(record)].filter(Boolean).join(" · ");
    if (remarks) drawLabel(context, remarks, "#e3e7ec", 0, size[1], size[0], width);
    drawOutlines(context, this.outlines, this.area);
    const labels = [...new Set(record.objects.map((object) => object.label))];
    canvas.setAttribute("aria-label", labels.join(", ") || "nothing found");
  }
}

const colourOf = (object) => COLOURS[Math.abs(object.class_id) % COLOURS.length];

// Only metric depth means anything by itself.
const metres = (answer) => answer?.kind === "metric" && `${+Number(answer.median).toPrecision(3)} m`;

const answers = (owner) =>
  Object.values(owner.attributes ?? {}).map((item) => item?.label ?? item?.text ?? metres(item));

function describe(object, withScore) {
  const track = object.track_id !== undefined && `#${object.track_id}`;
  const words = [object.label, track, withScore && object.score.toFixed(2), ...answers(object)];
  return words.filter(Boolean).join(" ");
}

function drawShape(context, object, scale) {
  const [left, top, right, bottom] = object.box.map((value) => value * scale);
  context.strokeStyle = context.fillStyle = colourOf(object);
  context.setLineDash(object.predicted ? [4, 3] : []);
  if (object.obb) {
    const [x, y, width, height] = object.obb.map((value) => value * scale);
    context.save();
    context.translate(x, y);
    context.rotate(object.obb[4]);
    context.strokeRect(-width / 2, -height / 2, width, height);
    context.restore();
  } else {
    context.strokeRect(left, top, right - left, bottom - top);
  }
  context.setLineDash([]);
  const points = (object.keypoints ?? []).map(
    ([x, y, score]) => score >= MIN_KEYPOINT_SCORE && [x * scale, y * scale],
  );
  const radius = context.lineWidth * 1.2;
  for (const [x, y] of points.filter(Boolean)) {
    context.fillRect(x - radius, y - radius, 2 * radius, 2 * radius);
  }
  context.beginPath();
  for (const limb of points.length === 17 ? LIMBS : []) {
    for (let joint = 1; joint < limb.length; joint++) {
      const [from, to] = [points[limb[joint - 1]], points[limb[joint]]];
      if (!from || !to) continue;
      context.moveTo(...from);
      context.lineTo(...to);
    }
  }
  context.stroke();
}

function drawLabel(context, text, colour, left, bottom, pictureWidth, canvasWidth) {
  const height = canvasWidth < 400 ? 12 : canvasWidth < 600 ? 14 : 16;
  const shown = shorten(text, 60);
  context.font = `${height - 4}px system-ui, sans-serif`;
  const width = context.measureText(shown).width + 6;
  const x = Math.max(0, Math.min(left - context.lineWidth / 2, pictureWidth - width));
  const y = bottom >= height ? bottom - height : Math.max(bottom, 0);
  context.fillStyle = colour;
  context.fillRect(x, y, width, height);
  context.fillStyle = "#0b0d10";
  context.textBaseline = "middle";
  context.fillText(shown, x + 3, y + height / 2 + 0.5);
}

// One request for all the screens. Its answer is a line of JSON, and then the JPEGs end to end.
export async function refresh(screens) {
  const byName = new Map(screens.map((screen) => [screen.name, screen]));
  const body = {
    // A little enlarging does not show, and the next size costs four times as much.
    width: Math.ceil(screens[0].canvas.clientWidth * Math.min(devicePixelRatio, 2) * 0.85),
    shown: Object.fromEntries(screens.map((screen) => [screen.name, screen.number])),
  };
  const response = await request("wall/pictures", { method: "POST", body });
  const bytes = new Uint8Array(await response.arrayBuffer());
  let end = bytes.indexOf(10) + 1;
  const shots = JSON.parse(new TextDecoder().decode(bytes.subarray(0, end)));
  await Promise.all(
    shots.map((shot) => {
      const jpeg = new Blob([bytes.subarray(end, (end += shot.size))], { type: "image/jpeg" });
      return byName.get(shot.record.source).receive(shot, jpeg);
    }),
  );
}
