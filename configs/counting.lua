-- How many people pass, and how long they wait, with a video that shows it.
local detector = vi.model { file = "models/yolov8n.onnx", labels = { "person" } }

function graph(stream)
  local people = stream:motion():infer(detector):track()
  people:line { name = "entry", points = { { 0.5, 0.9 }, { 0.5, 0.2 } } }
  people:zone { name = "queue", points = { { 0.6, 0.3 }, { 1, 0.3 }, { 1, 0.8 }, { 0.6, 0.8 } } }

  people:rule(function(frame)
    for _, event in ipairs(frame.events) do
      if event.type == "enter" and event.occupancy == 5 then frame:emit("crowded") end
    end
  end)
  stream:video()
end
