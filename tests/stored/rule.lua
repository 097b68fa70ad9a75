-- rule-1.msgpack is this script's state after three frames, in format 1. Never write it again.
local net = vi.model { file = "detr-resnet-50" }
local kept = { net = net, floor = math.floor, bytes = "\xff", half = 0.5, model = vi.model }
kept[kept] = kept

function graph(stream)
  stream:infer(net):rule(function(frame)
    local before = kept.count and kept.count() or 0
    kept.count = function() return before + 1 end
    kept.first, kept.object = kept.first or frame, kept.object or frame.objects[1]
    string.calls, math.pi = (string.calls or 0) + 1, nil
    frame:emit("state", {
      before = before, calls = string.calls, drawn = math.random(1000), byte = kept.bytes:byte(),
      first = kept.first.frame, score = kept.object.score, points = kept.object.keypoints,
      names = { tostring(frame), tostring(kept[kept].net), stream.params.lane },
      half = kept.floor(kept.half), pi = math.pi,
    })
  end)
end
