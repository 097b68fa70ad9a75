import json

from tests.support.jobs import command

SCRIPT = """function graph(stream)
  if stream.name == "a~2.mp4" then error("not " .. stream.params.password) end
  stream:infer(%s, { every = tonumber(stream.params.every) }):where { label = stream.params.label }
end"""
LIST = """url,name,every,label,password
a.mp4,,1
rtsp://me:s3cret@127.0.0.1:1/a,gate,2
rtsp://me:s3cret@/a,no-host
gone.mp4
a.mp4,GATE
rtsp://127.0.0.1:1/b,zero,0
rtsp://127.0.0.1:1/c,unknown,1,unicorn
b/a.mp4,,1,,s3cret
a.mp4,,3
10.0.0.5/live?pwd=s3cret
empty
"a.mp4
"""


def test_every_bad_row_is_told_with_its_line(tmp_path, shapes_model):
    script, table = tmp_path / "graph.lua", tmp_path / "list.csv"
    script.write_text(SCRIPT % json.dumps(str(shapes_model)))
    table.write_text(LIST)
    for folder in ("b", "empty"):
        (tmp_path / folder).mkdir()
    for name in ("a.mp4", "b/a.mp4"):
        (tmp_path / name).write_text("video")

    def faults(*arguments):
        outcome = command("check", *arguments, "--sources", table)
        assert "s3cret" not in outcome.output
        lines = (line.removeprefix(f"{table}:") for line in outcome.output.splitlines())
        found = dict(line.split(": ", 1) for line in lines if line[0].isdigit())
        assert outcome.exit_code == (2 if found else 0), outcome.output
        return {int(line): fault for line, fault in found.items()}

    assert list(faults()) == [4, 5, 6, 10, 11, 12, 13]
    found = faults(script)
    assert list(found) == list(range(4, 14))
    assert "gone.mp4" in found[5] and "graph.lua:3" in found[7] and "unicorn" in found[8]
    assert "not ***" in found[9]
    table.write_text("".join(LIST.splitlines(keepends=True)[:3]))
    assert not faults(script)
    assert command("check").exit_code == 2
