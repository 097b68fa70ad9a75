-- A rule that drops small people, tags near ones, and emits an event when a crowd forms.
local people = vi.model { file = "models/yolov8n.onnx", labels = { "person" } }

function graph(stream)
  local was_crowded = false  -- lasts from frame to frame, for this source alone

  stream:infer(people):rule(function(frame)
    local count = 0
    for _, person in ipairs(frame.objects) do
      local height = (person.box[4] - person.box[2]) / frame.height
      if height < 0.05 then
        person:drop()
      else
        count = count + 1
        person:tag("distance", height > 0.4 and "near" or "far")
      end
    end
    local crowded = count >= 3
    if crowded and not was_crowded then frame:emit("crowd", { people = count }) end
    was_crowded = crowded
  end)
end
