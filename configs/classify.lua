-- Classification: each frame gets the attribute "subject", with its five likeliest classes.
local classifier = vi.model {
  file = "models/mobilenet_v2.onnx", task = "classify", top_k = 5,
  mean = { 0.5, 0.5, 0.5 }, std = { 0.5, 0.5, 0.5 },  -- RGB in [-1, 1]
  resize = "center_crop", crop_fraction = 0.875, interpolation = "pillow_bilinear",
}

function graph(stream)
  stream:infer(classifier, { name = "subject" })
end
