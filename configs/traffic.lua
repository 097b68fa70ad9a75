-- A cascade: detect, track, then classify each vehicle now and then and let the answers vote.
local traffic = vi.model { file = "models/yolov8n.onnx", name = "traffic", confidence = 0.3 }
local kind = vi.model {
  file = "models/mobilenet_v2.onnx", task = "classify", resize = "stretch",
  mean = { 0.5, 0.5, 0.5 }, std = { 0.5, 0.5, 0.5 },  -- RGB in [-1, 1]
}

function graph(stream)
  -- Vehicles pass a gate quickly, so sources named gate... are looked at more often.
  local at_gate = stream.name:match "^gate"

  local objects = stream:infer(traffic, { every = at_gate and 1 or 2 }):track { predict = true }
  objects:where { label = { "car", "bus", "truck" }, min_width = 32 }
    :infer(kind, { name = "kind", every = at_gate and 5 or 15, keep = "vote", pad = 0.1 })
end
