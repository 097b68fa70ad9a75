-- Small objects in large frames: look at six overlapping tiles of the lower three quarters.
local detector = vi.model { file = "models/yolov8n.onnx" }

function graph(stream)
  stream:region { box = { 0, 0.25, 1, 1 } }
    :tiles { columns = 3, rows = 2, overlap = 0.2, whole = true }  -- whole: for large objects
    :infer(detector)
end
