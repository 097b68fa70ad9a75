-- Find objects in every frame. The built-in model is downloaded on first use.
local detector = vi.model { file = "detr-resnet-50", confidence = 0.7 }

function graph(stream)
  stream:infer(detector)
end
