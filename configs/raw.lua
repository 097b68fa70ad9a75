-- Raw tensors: a model's outputs as they are, here for one frame in 25.
local logits = vi.model {
  file = "models/mobilenet_v2.onnx", task = "raw", resize = "stretch",
  mean = { 0.5, 0.5, 0.5 }, std = { 0.5, 0.5, 0.5 },  -- RGB in [-1, 1]
}

function graph(stream)
  stream:infer(logits, { name = "logits", every = 25 })
end
