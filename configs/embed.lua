-- Embeddings: each person gets a vector for their appearance, which the tracker also uses.
local people = vi.model { file = "models/yolov8n.onnx", labels = { "person" } }
local reid = vi.model {
  file = "models/osnet_x0_25_msmt17.onnx", task = "embed", resize = "stretch",
  mean = { 0.485, 0.456, 0.406 }, std = { 0.229, 0.224, 0.225 },
}

function graph(stream)
  stream:infer(people):infer(reid, { name = "appearance" }):track()
end
