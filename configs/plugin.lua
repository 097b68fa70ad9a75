-- A head and a callback written in Python. Run with: --plugin configs/plugin.py
local classifier = vi.model {
  file = "models/mobilenet_v2.onnx", head = "Certainty", resize = "stretch",
  mean = { 0.5, 0.5, 0.5 }, std = { 0.5, 0.5, 0.5 },  -- RGB in [-1, 1]
}

function graph(stream)
  stream:infer(classifier, { name = "certainty" }):rule("report_doubt")
end
