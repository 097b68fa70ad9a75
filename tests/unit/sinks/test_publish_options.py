"""The `publish` verb, its URLs, and sources' names in topics."""

import pickle
import traceback
from importlib.util import find_spec

import pytest
from rich.pretty import pretty_repr

import videoinfer as vi
from tests.conftest import need
from videoinfer.graph.builder import nodes_for
from videoinfer.graph.ops import verbs
from videoinfer.sinks.publishing.options import (
    BrokerLogin,
    kafka_topic,
    mqtt_topic,
    publish_options,
)


def parse(url, **options):
    return publish_options({"url": url, **options}, "--publish")


def test_lua_python_and_the_url_alone_say_the_same(tmp_path, shapes_model):
    script = tmp_path / "graph.lua"
    script.write_text(f"""
        function graph(stream)
          stream:infer("{shapes_model}"):publish {{
            url = "mqtt://host/cameras/{{source}}", only = "events", format = "dlstreamer",
            queue = 9,
          }}:track()
        end""")

    def graph(stream):
        url = "MQTT://Host:1883/cameras/%7Bsource%7D?queue=9"
        stream.infer(shapes_model).publish(url=url, only="events", format="dlstreamer").track()

    flag = parse(" mqtt://host/cameras/{source}?only=events&format=dlstreamer&queue=9\n")
    for built in (vi.Graph.from_lua(script), vi.Graph(graph)):
        _, publish, track = nodes_for(built, "gate")
        assert publish.verb == "publish" and {publish.options} == {flag}
        assert track.input == 0
    assert pickle.loads(pickle.dumps(flag)) == flag
    assert parse(flag.name) == flag


def test_a_webhook_s_options_follow_its_hash(tmp_path, shapes_model):
    script = tmp_path / "graph.lua"
    script.write_text(f"""
        function graph(stream)
          stream:infer("{shapes_model}"):publish {{
            url = "https://me:a#b@host/x?queue=1&to=a%40b", events = {{ "linger", "cross" }},
            headers = {{ ["X-Key"] = "k\\n" }},
          }}
        end""")
    flag = parse("HTTPS://me:a#b@host:443/x?queue=1&to=a%40b#events=cross,linger&header=x-key:k")
    assert flag.name == "https://***@host:443/***#events=cross,linger" and flag.queue == 256
    assert flag.login == BrokerLogin("me", "a#b") and flag.request.headers == (("x-key", "k"),)
    assert nodes_for(vi.Graph.from_lua(script), "gate")[1].options == flag
    assert parse("https://host/x?to=a@b.example").request.target == "/x?to=a@b.example"
    assert parse("https://host#only=events").name == "https://host:443/#only=events"


def test_a_corrected_login_keeps_its_destination():
    def same(*urls):
        return len({parse(url).destination for url in urls}) == 1

    assert same("mqtt://a:b@h/t", "mqtts://c:d@h/t?events=linger&queue=9")
    assert same("http://h/a?token=1", "https://u:p@h/a/?token=2#header=a:b")
    assert not same("https://h/a", "https://h/b") and not same("http://h?to=1", "http://h?to=2")
    assert not same("mqtt://h/a", "mqtt://h/b") and not same("mqtt://h:1/a", "mqtt://h:2/a")


def test_defaults():
    assert parse("mqtt://host").name == "mqtt://host:1883/videoinfer/{source}"
    assert parse("mqtts://[::1]/").name == "mqtts://[::1]:8883/videoinfer/{source}"
    assert parse("kafka://a,b:9093").name == "kafka://a:9092,b:9093/videoinfer"
    options = parse("mqtt://host")
    assert (options.only, options.format, options.queue, options.qos) == (
        ("all", "videoinfer", 256, 1)
    )


@pytest.mark.parametrize(
    "typed, meant",
    [
        ("hunter2", "hunter2"),
        ("hunter2@%2F", "hunter2@/"),
        ("hunter2%2F%40%23+é", "hunter2/@#+é"),
        *[(raw, raw) for raw in ("hunter2@:,", "a/hunter2", "a?hunter2", "hunter2#", "hunter2%")],
    ],
)
def test_a_password_is_decoded_and_never_shown(typed, meant):
    options = parse(f"kafka://me%40home:{typed}@a,b/events?sasl=scram-sha-512&tls=true")
    assert options.login == BrokerLogin("me@home", meant)
    assert options.shown() == {
        "url": "kafka://***@a:9092,b:9092/events",
        "tls": True,
        "sasl": "scram-sha-512",
    }
    node = verbs()["publish"](None, "graph.lua:1", options)
    assert "hunter2" not in f"{node!r} {options} {options.name} {pretty_repr(options)}"


@pytest.mark.parametrize(
    "url, options, problem",
    [
        (None, {}, "it needs a url"),
        (["mqtt://u:hunter2@h"], {}, "it needs a url"),
        ("u:hunter2@h:1883", {}, "must start with one of mqtt://"),
        ("amqp://u:hunter2@h", {}, "must start with one of mqtt://"),
        ("mqtt://u:hunter2", {}, "needs a host"),
        ("mqtt://u:hunter2@", {}, "needs a host"),
        ("mqtt://u:hunter2@h:70000", {}, "from 1 to 65535"),
        ("mqtt://u:12/hunter2@h", {}, "/ as %2F"),
        ("mqtt://u/v:hunter2@h", {}, "/ as %2F"),
        ("mqtt://u:a@b?hunter2@h", {}, "? as %3F"),
        ("mqtt://u:hunter2/%41@h", {}, "half quoted"),
        ("mqtt://u:hunter2@[1::2::3]", {}, "needs a host"),
        ("mqtt://u:hunter2@a..b", {}, "needs a host"),
        ("mqtt://u:hunter2%ff@h", {}, "not UTF-8"),
        ("mqtt://u:hunter2@h/a\nb", {}, "line breaks"),
        ("mqtt://u:hunter2@h/" + "a" * 5000, {}, "at most 4000"),
        ("mqtt://:hunter2@h", {}, "user:password"),
        ("mqtt://h?password=hunter2", {}, "unknown option 'password'"),
        ("mqtt://h", {"password": "hunter2"}, "unknown option 'password'"),
        ("mqtt://a,b", {}, "one broker"),
        ("mqtt://h/a/#", {}, "cannot hold '#'"),
        ("mqtt://h/a/+/b", {}, "cannot hold '+'"),
        ("mqtt://h/a%00", {}, "cannot hold"),
        ("mqtt://h/{name}", {}, "only {source}"),
        ("kafka://h/a/{source}", {}, "a Kafka topic has"),
        ("kafka://h/" + "a" * 250, {}, "up to 249"),
        ("mqtt://h?onyl=events", {}, "did you mean 'only'"),
        ("mqtt://h?format=xml", {}, "choose from dlstreamer, videoinfer"),
        ("mqtt://h?queue=many", {}, "queue cannot be 'many'"),
        ("mqtt://h", {"queue": 0}, "queue cannot be 0"),
        ("mqtt://h?qos=2", {}, "qos cannot be 2"),
        ("mqtt://h?queue=5", {"queue": 6}, "given twice"),
        ("mqtt://h?ca=ca.pem", {}, "MQTT over TLS is mqtts://"),
        ("mqtts://h?ca=missing.pem", {}, "there is no file missing.pem"),
        ("kafka://h?qos=0", {}, "qos is for mqtt://"),
        ("kafka://h?sasl=plain", {}, "sasl needs a login"),
        ("kafka://u@h", {}, "needs a password"),
        ("kafka://h?ca=ca.pem&tls=false", {}, "tls is false"),
        ("mqtt://h?events=", {}, "events cannot be"),
        ("mqtt://h?only=all", {"events": "linger"}, "leave out `only`"),
        ("mqtt://h", {"headers": {"a": "hunter2"}}, "headers is for http://"),
        ("https://h/a#hunter2", {}, "starts options"),
        ("https://h/hunter2#a#events=x", {}, "another # as %23"),
        ("https://h/hunter2#event=x", {}, "did you mean 'events'"),
        ("https://h/hunter2#header=Bearer hunter2", {}, "header=Name:value"),
        ("https://a,b/hunter2", {}, "needs a host"),
        ("http://h/hunter2#ca=ca.pem", {}, "ca is for"),
        ("https://h", {"headers": "hunter2"}, "headers must be a table"),
        ("https://h", {"headers": {"a": "hunter2\nb: c"}}, "one line of ASCII"),
        ("https://h", {"headers": {"Content-Length": "1"}}, "cannot be set"),
        ("https://u:hunter2@h", {"headers": {"Authorization": "hunter2"}}, "not both"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes_are_named_without_the_password(url, options, problem):
    with pytest.raises(vi.SettingsError) as caught:
        parse(url, **options)
    assert str(caught.value).startswith("--publish: ") and problem in str(caught.value)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_kafka_security_settings(tmp_path):
    need(find_spec("confluent_kafka"), "confluent-kafka is not installed")
    from videoinfer.sinks.publishing.kafka import producer_settings

    def security(url):
        settings = producer_settings(parse(url))
        return {k: v for k, v in settings.items() if k.startswith(("security", "sasl", "ssl"))}

    (tmp_path / "ca.pem").touch()
    assert security("kafka://h") == {"security.protocol": "plaintext"}
    assert security("kafka://h?tls=true") == {"security.protocol": "ssl"}
    assert security("kafka://u:p@h")["security.protocol"] == "sasl_plaintext"
    assert security(f"kafka://u:p%21@h?sasl=scram-sha-256&ca={tmp_path}/ca.pem") == {
        "security.protocol": "sasl_ssl",
        "ssl.ca.location": f"{tmp_path}/ca.pem",
        "sasl.mechanism": "SCRAM-SHA-256",
        "sasl.username": "u",
        "sasl.password": "p!",
    }


@pytest.mark.parametrize(
    "source, mqtt, kafka",
    [
        ("gate/a b.mp4", "gate/a b.mp4", "gate_a_b.mp4"),
        ("a+b#1", "a%2Bb%231", "a_b_1"),
        ("$SYS/$x", "%24SYS/$x", "-SYS__x"),
        ("50%\0\n", "50%25%00%0A", "50___"),
        ("__consumer_offsets", "__consumer_offsets", "-_consumer_offsets"),
        ("..", "..", "-."),
        ("{source}é\uffff", "{source}é%EF%BF%BF", "-source___"),
        ("a" * 300 + "b", "a" * 300 + "b", "a" * 248 + "b"),
    ],
    ids=range(8),
)
def test_a_name_in_a_topic_stays_text(source, mqtt, kafka):
    assert mqtt_topic("{source}", source) == mqtt
    assert kafka_topic("{source}", source) == kafka
