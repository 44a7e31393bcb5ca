"""Whatever a client sends, a real server process stays alive and never answers with a 5xx."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from reloads import Operator, made, until
from serving import chat, served

from router_core.inference import schema_trial

BODY = {"model": "auto", "messages": chat("Hi"), "max_tokens": 12}
NUMBERS = [0, 1, -1, 2, 3, 7, 100, 0.5, -0.0, 1e-300, 1e300, 2**31, 2**63, -(2**63), 10**400, float("nan")]
TEXTS = ["", " ", "Hi", "auto", "c0", "\0", "\u200b", "天🌧", "<|end|>", "{{ 1 }}", '{"a": 1}', "word " * 300]
NUMBER_RULES = ["minimum", "maximum", "exclusiveMinimum", "multipleOf", "minLength", "maxLength"]
NUMBER_RULES += ["minItems", "maxItems", "minProperties", "maxProperties"]
TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with served(made(tiny("llama"), folder, 1), "--log-requests", folder / "requests.jsonl") as client:
        yield Operator(client)


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def chained(length, wrap=lambda link: record(next=link)):
    links = {f"d{n}": wrap({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


def matching(pattern):
    return {"type": "string", "pattern": pattern}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (chained(1500), "too complex"),
        ({"type": "object", "properties": {f"p{n}": {} for n in range(8000)}}, "over 5000 properties"),
        ({"type": "object", "properties": {f"p{n}": {} for n in range(700)}}, "could not be followed"),
        (matching("^((a{1,100}){1,100}){1,100}$"), "nested repeats"),
        (matching("a?" * 6000), "over 10000 characters"),
        ({"$ref": "#"}, "cannot be enforced"),
        (record(first={"const": 1}, later=matching("^(a?){1000}a{1000}$")), "could not be followed"),
        ({"type": "array", "minItems": 10**400}, "counts of items"),
        ({"$ref": "#/default", "default": {"type": "array", "minItems": 10**9}}, "too complex"),
        (matching("(?i)" + r"[\s\S]" * 1600), "too complex"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_schema_that_is_too_much_gets_a_400(server, schema, message):
    response = server.http.post("/v1/chat/completions", json=BODY | formatted(schema) | {"max_tokens": 60})
    assert (response.status_code, message in response.text) == (400, True), response.text
    assert server.http.post("/v1/chat/completions", json=BODY | formatted(chained(2))).status_code == 200


@pytest.mark.parametrize(
    "schema",
    [
        chained(60),
        record(**{f"p{n}": {"type": "integer"} for n in range(2000)}),
        {"enum": [f"value {n}" for n in range(5000)]},
        matching(r"^([a-z0-9]{1,63}\.){1,127}[({]{2}.{0,65535}$"),
        {"$defs": {"tree": record(kids={"items": {"$ref": "#/$defs/tree"}})}, "$ref": "#/$defs/tree"},
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_large_schema_of_a_usual_kind_is_still_enforced(server, schema):
    response = server.http.post("/v1/chat/completions", json=BODY | formatted(schema))
    assert response.json()["choices"][0]["message"]["content"][0] in '{"'


def test_the_schemas_of_a_request_share_their_time_and_a_killed_trial_process_is_replaced(monkeypatch):
    grammar = json.dumps({"grammars": [{"json_schema": {"type": "null"}}]})
    monkeypatch.setattr(schema_trial, "SECONDS", 0.05)
    monkeypatch.setattr(schema_trial, "_FREE_SECONDS", 0)
    trials = schema_trial.Trials()
    assert trials.passes(grammar) and not all(trials.passes(grammar) for _ in range(10_000))
    with schema_trial.Trials._process as process:
        process.kill()
    assert schema_trial.Trials().passes(grammar)


class Generator(random.Random):
    """Mostly valid requests, so that they get far, with odd values in any place."""

    def some(self, make, most=3):
        return [make() for _ in range(self.randint(0, most))]

    def junk(self, depth=2):
        if depth and self.random() < 0.3:
            items = self.some(lambda: self.junk(depth - 1))
            return self.choice([items, {self.choice(TEXTS[:8]): item for item in items}])
        deep = json.loads("[" * 150 + "]" * 150)
        return self.choice([*NUMBERS, *TEXTS, None, True, False, [], {}, deep])

    def regex(self, depth=3):
        if not depth or self.random() < 0.25:
            atoms = ["a", "ab", ".", r"\d", r"\w", "[a-c]", '[^"]', r"\p{L}", "天", "", "^", "$", "(?i)"]
            return self.choice([*atoms * 4, "(", "[", "\\", r"\b", "(?=a)", r"\1", "{", r"[^\s\S]"])
        low = self.choice([0, 1, 2, 20, 100, 1000])
        repeat = self.choice(["", "*", "+", "?", f"{{{low}}}", f"{{{low},}}", f"{{0,{low}}}"])
        return f"({self.choice(['', '|']).join(self.regex(depth - 1) for _ in range(2))}){repeat}"

    def schema(self, depth=3):
        def inner():
            return self.schema(depth - 1)

        def named():
            return {name: inner() for name in self.sample("abc", self.randint(0, 3))}

        leaves = [
            lambda: {"type": self.choice(TYPES)},
            lambda: matching(self.choice(["{}", "^{}$"]).format(self.regex())),
            lambda: {self.choice(NUMBER_RULES): self.choice(NUMBERS)},
            lambda: {"enum": self.some(self.junk)},
            lambda: {"format": self.choice(["date", "email", "uuid", "odd"])},
            lambda: {"$ref": self.choice(["#", "#/$defs/a", "#/properties/a", "#/items", "#a"])},
        ]
        branches = [
            lambda: record(**named()),
            lambda: {"properties": named(), "additionalProperties": inner()},
            lambda: {"$defs": named()},
            lambda: {"patternProperties": {self.regex(1): inner()}},
            lambda: {"type": "array", "items": inner(), "prefixItems": self.some(inner)},
            lambda: {self.choice(["anyOf", "allOf", "oneOf"]): self.some(inner)},
        ]
        parts = [self.choice(leaves + branches * bool(depth))() for _ in range(self.choice([1, 1, 2]))]
        return {key: value for part in parts for key, value in part.items()}

    def huge_schema(self):
        wrap = self.choice([lambda s: record(a=s), lambda s: {"items": s}, lambda s: {"anyOf": [s, s]}])
        return chained(self.choice([10, 100, 300, 3000]), wrap)

    def message(self):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": self.choice(TEXTS)}}
        role = self.choice(["user", "assistant", "system", "developer", "tool"])
        extra = self.choice([{}, {}, {"tool_calls": [call]}, {"reasoning": "Hm."}, {"tool_call_id": "1"}])
        text = self.choice(TEXTS)
        return {"role": role, "content": self.choice([text, [{"type": "text", "text": text}]]), **extra}

    def request(self):
        path = self.choice(["chat/completions"] * 4 + ["responses"] * 2 + ["route"])
        messages, schema = (
            [*self.some(self.message, 2), *chat("Hi"), *self.some(self.message, 1)],
            self.schema(),
        )
        function = {"name": self.choice(["f", "a b", "(", "天"]), "parameters": self.schema(1)}
        choice = self.choice(["auto", "required", "none", {"type": "function", "function": function}])
        tools = [{"type": "function", "function": function | {"strict": self.random() < 0.3}}]
        format = formatted(self.huge_schema() if self.random() < 0.05 else schema)["response_format"]
        if path == "responses":
            body = {"input": messages, "max_output_tokens": 10}
            features = [{"text": {"format": format}}] * 3 + [{"truncation": "auto", "top_logprobs": 2}]
        else:
            body = {"messages": messages, "max_tokens": 10}
            features = [{"response_format": format}] * 3 + [{"n": 2, "logprobs": True, "top_logprobs": 20}]
        features += [{"tools": tools, "tool_choice": choice}] * 2 + [{"stream": True}] * 2
        features += [
            {"temperature": self.choice([1e-5, 1, 2]), "top_p": self.choice([0, 0.5]), "seed": -(2**63)},
            {"temperature": 1, "top_k": self.choice([1, 700, 2**31 - 1]), "min_p": self.choice([0, 1])},
            {"repetition_penalty": self.choice([0.01, 100]), "logit_bias": {"4": self.choice([100, -100])}},
            {"stop": self.some(lambda: self.choice(TEXTS[:-1])), "cache_salt": self.choice(TEXTS[1:-1])},
        ]
        for feature in self.sample(features, self.randint(1, 3)):
            body |= feature
        body["model"] = self.choice(["auto", "auto", "c1", "base"])
        sent = json.dumps(self.spoiled(body) if self.random() < 0.35 else body).encode()
        if self.random() < 0.05:
            place = self.randrange(len(sent))
            sent = sent[:place] + self.choice([b"\xff", b"\\ud83d", b'"', b"9" * 5000]) + sent[place:]
        return path, sent

    def spoiled(self, value, depth=0):
        """With junk in one place."""
        if not isinstance(value, dict | list) or not value or (depth and self.random() < 0.2):
            return self.junk()
        key, copy = self.choice([*value] if isinstance(value, dict) else range(len(value))), value.copy()
        copy[key] = self.spoiled(value[key], depth + 1)
        return copy


@pytest.mark.parametrize("count", [300, pytest.param(3000, marks=pytest.mark.long)])
def test_generated_requests_never_kill_the_server_or_get_a_5xx(server, count):
    def send(seed):
        path, body = Generator(seed).request()
        response = server.http.post(f"/v1/{path}", content=body, headers={"Content-Type": "application/json"})
        assert response.status_code < 500 and "server_error" not in response.text, (seed, body[:2000])
        return response.status_code

    with ThreadPoolExecutor(4) as pool:
        statuses = Counter(pool.map(send, range(count)))
    assert min(statuses[200], statuses[400]) > count / 5, statuses
    until(lambda: not server.metric("requests_running"))
    assert server.metric('requests_total{status="5') == 0
    assert server.http.get("/health").status_code == 200 and "Traceback" not in "".join(server.log)
