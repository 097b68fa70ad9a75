-- Instance segmentation: each object gets a mask. The task comes from the model's metadata.
local segmenter = vi.model { file = "models/yolov8n-seg.onnx" }

function graph(stream)
  stream:infer(segmenter)
end
