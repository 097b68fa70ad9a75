-- Keypoints: each person gets 17 of them, and a track id.
local pose = vi.model { file = "models/yolov8n-pose.onnx" }

function graph(stream)
  stream:infer(pose):track()
end
