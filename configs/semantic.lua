-- Semantic segmentation: each frame gets the share of its pixels that each class covers.
local scene = vi.model {
  file = "models/deeplabv3_mnv2_voc.onnx", name = "scene", task = "semantic",
  resize = "stretch", mean = { 0.5, 0.5, 0.5 }, std = { 0.5, 0.5, 0.5 },  -- RGB in [-1, 1]
  names = {
    "background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair",
    "cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa",
    "train", "tvmonitor",
  },
}

function graph(stream)
  stream:infer(scene)
end
