-- 60 frame models dealt round-robin to sources named 000.mp4, 001.mp4 and so on, and 36
-- classifiers dealt likewise to the sources whose model finds objects.
local kinds = { "yolov5n_raw", "yolov8n", "yolov8n-seg", "yolov8n-pose", "deeplabv3_mnv2_voc" }
local half = { 0.5, 0.5, 0.5 }

function graph(stream)
  local index = tonumber(stream.name:match "%d+")
  local kind = kinds[index % 5 + 1]
  local file = string.format("%s-%d.onnx", kind, index % 60 // 5)
  if kind == "deeplabv3_mnv2_voc" then
    stream:infer(vi.model { file = file, task = "semantic", mean = half, std = half })
    return
  end
  local classifier = vi.model {
    file = string.format("mobilenet_v2-%d.onnx", (index - index // 5) % 36),
    task = "classify", mean = half, std = half,
  }
  stream:infer(vi.model { file = file }):track():infer(classifier, { name = "kind", every = 15 })
end
