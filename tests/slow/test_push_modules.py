"""push() with the modules that people have. It needs torch and onnxscript, and takes minutes.

PATH=build/bin:$PATH pytest tests/slow/test_push_modules.py
"""

import collections
import pickle
import threading

import numpy as np
import pytest

from binding import gpud
from harness import has_gpu

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn, dist = torch.nn, torch.distributions

DRAWS = 20_000


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def server(request):
    if request.param == "cuda" and not has_gpu():
        pytest.skip("no NVIDIA GPU")
    with gpud.serve(device=request.param) as server:
        yield server


@pytest.fixture
def client(server):
    torch.manual_seed(0)
    yield server
    for model in server.models():
        server.unload(model["name"])


class Wrapped(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def assert_same(got, expected):
    got = getattr(got, "nested", got)
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        got, expected = tuple(got.values()), tuple(expected.values())
    if isinstance(expected, tuple | list):
        assert isinstance(got, list if isinstance(expected, list) else tuple)
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif expected is None:
        assert got is None
    else:
        assert got.shape == expected.shape
        np.testing.assert_allclose(got, expected.detach().numpy(), atol=1e-5, rtol=1e-4)


def assert_standard_normal(draws):
    """Each column, within five standard errors."""
    limit = 5 / np.sqrt(len(draws))
    np.testing.assert_allclose(draws.mean(0), 0, atol=limit)
    np.testing.assert_allclose(draws.std(0), 1, atol=limit)
    np.testing.assert_allclose((abs(draws) < 1).mean(0), 0.6827, atol=limit / 2)


def assert_drawn_from(draws, chances):
    chances = chances.detach().numpy()
    shares = np.bincount(draws.astype(int), minlength=len(chances)) / len(draws)
    assert (abs(shares - chances) <= 5 * np.sqrt(chances * (1 - chances) / len(draws)) + 1e-4).all()


State = collections.namedtuple("State", "h c")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.lstm, self.head = nn.Linear(5, 6), nn.LSTM(6, 8), nn.Linear(8, 3)

    def forward(self, obs, state, negate=False):
        x = self.encode(torch.cat([obs["position"], obs["speed"]], 1))
        y, state = self.lstm(x[None], state)
        logits = self.head(y[0])
        return {"logits": -logits if negate else logits, "state": State(*state), "extra": None}


class Heads(nn.Module):
    def forward(self, x):
        return {"policy": x + 1, "state": (x * 2, x * 3)}


def test_plain_inputs_give_a_flat_tuple_that_knows_the_modules_keys(client):
    client.push("heads", Heads(), torch.zeros(2, 3))
    results = pickle.loads(pickle.dumps(client.model("heads")(np.ones((2, 3), np.float32))))
    policy, h, c = results
    assert [policy[0, 0], h[0, 0], c[0, 0]] == [2, 2, 3]
    assert results[0] is results["policy"] and results["state"][1] is c
    assert list(results.keys()) == ["policy", "state"] and "state" in results
    assert type(results.nested) is dict


@pytest.mark.parametrize("example_rows", [1, 2])
def test_dictionaries_and_an_lstms_state_keep_their_form_at_any_rows(client, example_rows):
    net, zeros = Recurrent(), np.zeros((1, example_rows, 8))
    obs = {"position": np.zeros((example_rows, 3)), "speed": np.zeros((example_rows, 2))}
    client.push("net", net, obs, (zeros, zeros), kwargs={"negate": True})
    model = pickle.loads(pickle.dumps(gpud.connect().model("net")))
    assert [(port.name, port.shape) for port in model.inputs] == [
        ("obs.position", (None, 3)),
        ("obs.speed", (None, 2)),
        ("state.0", (1, None, 8)),
        ("state.1", (1, None, 8)),
    ]
    assert [port.name for port in model.outputs] == ["logits", "state.h", "state.c"]
    for rows in (1, 7):
        obs = {"speed": torch.randn(rows, 2), "position": torch.randn(rows, 3)}
        ours = theirs = (torch.randn(1, rows, 8), torch.randn(1, rows, 8))
        for _ in range(3):
            got, expected = model(obs, state=ours), net(obs, theirs, negate=True)
            assert_same(got, expected)
            ours, theirs = got["state"], expected["state"]
    single = model({key: value[0] for key, value in obs.items()}, [s[:, 0] for s in ours])
    assert_same(single["logits"], net(obs, theirs, negate=True)["logits"][0])
    assert client.models()[0]["batching"] == "rows"


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (lambda: nn.LSTM(4, 8), lambda n: (torch.randn(5, n, 4), tuple(torch.randn(2, 1, n, 8)))),
        (lambda: nn.GRU(4, 8, 2), lambda n: (torch.randn(2, n, 4), torch.randn(2, n, 8))),
        (lambda: nn.GRU(4, 8), lambda n: (torch.randn(5, n, 4),)),
        (lambda: nn.LSTMCell(4, 8), lambda n: (torch.randn(n, 4), tuple(torch.randn(2, n, 8)))),
        (lambda: nn.GRUCell(4, 8), lambda n: (torch.randn(n, 4), torch.randn(n, 8))),
        (
            lambda: Wrapped(lambda _, x: [*x.chunk(2, 1), x.split([1, 5], 1), x, x]),
            lambda n: (torch.randn(n, 6),),
        ),
    ],
    ids=["lstm", "two-layer-gru", "stateless-gru", "lstm-cell", "gru-cell", "chunk-and-split"],
)
def test_the_rows_are_found_on_any_axis(client, make, inputs):
    net = make()
    client.push("net", net, *inputs(2))
    for rows in (1, 2, 9):
        arguments = inputs(rows)
        assert_same(client.model("net")(*arguments), net(*arguments))


def test_dynamic_shapes_name_the_axes_that_vary(client):
    net = Wrapped(lambda m, ids: m.table(ids).mean(1), table=nn.Embedding(10, 4))
    ids = torch.randint(10, (2, 5))
    client.push("net", net, ids, dynamic_shapes=({0: "batch", 1: torch.export.Dim("length")},))
    ids = torch.randint(10, (3, 11))
    assert_same(client.model("net")(ids), net(ids))
    for wrong in ({"idz": {0: "batch"}}, ({2: "batch"},), ("batch",)):
        with pytest.raises(gpud.InvalidError, match="dynamic_shapes"):
            client.push("net", net, ids, dynamic_shapes=wrong)


def test_one_observation_will_do_as_the_example(client):
    net = nn.Linear(4, 2)
    client.push("net", torch.compile(net), np.zeros(4))
    for x in (torch.randn(4), torch.randn(3, 4)):
        assert_same(client.model("net")(x), net(x))


def test_an_example_of_another_fixed_size_is_exported_again(client):
    net = nn.Conv1d(2, 3, 3)
    client.push("net", net, torch.zeros(2, 2, 8))
    first = client._exports["net"]
    client.push("net", net, torch.zeros(5, 2, 8))
    assert client._exports["net"] is first
    x = torch.randn(4, 2, 12)
    client.push("net", net, x)
    assert_same(client.model("net")(x), net(x))


def test_weights_never_reach_another_clients_graph(client, monkeypatch):
    ours, theirs = (nn.Sequential(nn.Linear(4, 4), last()) for last in (nn.Tanh, nn.ReLU))
    x = 3 * torch.randn(8, 4)
    client.push("policy", ours, x)
    with gpud.connect() as other:
        other.push("policy", theirs, x)
        monkeypatch.delattr(torch.onnx, "export")
        for pusher, net in ((client, ours), (client, ours), (other, theirs), (client, ours)):
            net[0].bias.data += 1
            pusher.push("policy", net)
            assert_same(client.model("policy")(x), net(x))
    ours[0].bias.data += 1
    client.push_weights("policy", ours.state_dict())
    assert_same(client.model("policy")(x), ours(x))


def test_a_module_that_cannot_be_copied_is_pushed_and_left_alone(client):
    def remember(module, x):
        module.last = module.layer(x)
        return module.last + module.mask

    net = Wrapped(remember, layer=nn.Linear(4, 2), lock=threading.Lock())
    net.register_buffer("mask", torch.tensor([0, -torch.inf]))
    x = torch.randn(3, 4)
    expected, last, generator = net(x), net.last, torch.get_rng_state()
    client.push("net", net, x)
    assert net.last is last and net.training and torch.equal(generator, torch.get_rng_state())
    assert_same(client.model("net")(x), expected)


def test_samples_follow_their_distributions(client):
    def sample(module, x):
        y = module.layer(x)
        choice, normal = dist.Categorical(logits=y, validate_args=True), dist.Normal(y, y.exp())
        action = choice.sample()
        return {
            "action": action,
            "log_prob": choice.log_prob(action),
            "normal": normal.sample(),
            "reparameterised": normal.rsample(),
            "coin": dist.Bernoulli(logits=y).sample(),
            "uniform": dist.Uniform(y, y + 2).sample(),
            "gumbel": nn.functional.gumbel_softmax(y).argmax(1),
        }

    net, x = Wrapped(sample, layer=nn.Linear(4, 3)), torch.randn(4)
    client.push("net", net, torch.randn(2, 4))
    got, y = client.model("net")(x.expand(DRAWS, 4)), net.layer(x).detach()
    for name in ("action", "gumbel"):
        assert_drawn_from(got[name], y.softmax(0))
    assert_same(got["log_prob"], y.log_softmax(0)[got["action"]])
    for name in ("normal", "reparameterised"):
        assert_standard_normal((got[name] - y.numpy()) / y.exp().numpy())
    assert_drawn_from(got["coin"][:, 0], torch.stack([-y[0], y[0]]).sigmoid())
    assert_drawn_from((got["uniform"][:, 0] - float(y[0])) * 2 % 4, torch.full((4,), 0.25))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: dist.Beta(x, x.flip(1)),
        lambda x: dist.Dirichlet(x),
        lambda x: dist.Gamma(x, 2.0),
        lambda x: dist.StudentT(x + 1),
        lambda x: dist.Laplace(x, x),
        lambda x: dist.Cauchy(x, x),
    ],
    ids=["beta", "dirichlet", "gamma", "student", "laplace", "cauchy"],
)
def test_draws_that_onnx_lacks_follow_pytorchs(client, make):
    def sample(_, x):
        choice = make(x)
        action = choice.sample()
        return action, choice.log_prob(action), choice.entropy()

    x = torch.tensor([0.4, 1, 2.5, 30]).expand(DRAWS, 4)
    client.push("net", Wrapped(sample), x[:2])
    action, log_prob, entropy = map(torch.from_numpy, client.model("net")(x))
    torch.testing.assert_close(log_prob, make(x).log_prob(action), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(entropy, make(x).entropy(), rtol=1e-3, atol=1e-3)
    deciles = make(x.repeat(10, 1)).sample().quantile(torch.arange(1, 10) / 10, dim=0)
    for column in range(4):
        tenths = torch.bucketize(action[:, column].contiguous(), deciles[:, column].contiguous())
        assert_drawn_from(tenths.numpy(), torch.full((10,), 0.1))


def test_the_gamma_functions_hold_for_any_argument(client):
    net = Wrapped(lambda _, x: (x.lgamma(), x.digamma()))
    x = torch.tensor([[-7.3, -0.5, 1e-6, 0.3, 1, 2, 5.5, 1e3, 1e9]])
    client.push("net", net, x)
    for got, expected in zip(client.model("net")(x), net(x), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)


def test_a_multivariate_normal_has_its_covariance(client):
    def sample(module, x):
        choice = dist.MultivariateNormal(module.layer(x), module.root @ module.root.T)
        action = choice.sample()
        return action, choice.log_prob(action)

    root = torch.tensor([[1.0, 0, 0], [0.5, 2, 0], [-1, 0.3, 0.7]])
    net, x = Wrapped(sample, layer=nn.Linear(4, 3), root=nn.Parameter(root)), torch.randn(4)
    client.push("net", net, torch.randn(2, 4))
    action, log_prob = client.model("net")(x.expand(DRAWS, 4))
    action, mean = torch.from_numpy(action), net.layer(x).detach()
    assert_same(log_prob, dist.MultivariateNormal(mean, scale_tril=root).log_prob(action))
    assert_standard_normal(((action - mean) @ root.inverse().T).numpy())
    assert dist.Distribution._validate_args  # push() turns this off only while it exports.


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_takes_any_number_of_steps(client, kind):
    net = kind(4, 8, batch_first=True)
    client.push("net", net, torch.randn(2, 5, 4), dynamic_shapes=({0: "batch", 1: "time"},))
    model = client.model("net")
    for x in (torch.randn(3, 9, 4), torch.randn(7, 4)):
        assert_same(model(x), net(x))


def branch_on_value(_, x):
    return x if x.sum() > 0 else -x


def branch_on_size(_, x):
    return x if x.shape[0] < 40 else -x


def draw_count(_, x):
    return dist.Poisson(x.exp()).sample()


def draw_two(_, x):
    return torch.multinomial(x.exp(), 2)


def through_closure():
    layer = nn.Linear(4, 4)
    return Wrapped(lambda _, x: layer(x), layer=layer)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Wrapped(branch_on_value), r"modules\.py:\d+ \(return x if x\.sum.*torch\.where"),
        (lambda: Wrapped(draw_count), "ONNX lacks"),
        (lambda: torch.jit._script.script(nn.Linear(4, 2)), "TorchScript"),
        (lambda: Wrapped(draw_two), r"without replacement.*modules\.py:\d+"),
        (lambda: Wrapped(lambda _, x: dist.Normal(x, 1)), "returns a Normal"),
        (lambda: Wrapped(lambda _, x: x @ torch.ones(3, 3)), r"on the example at .*modules\.py"),
        (through_closure, "closure"),
    ],
    ids=["value", "operator", "script", "replacement", "object", "example", "closure"],
)
def test_a_refusal_names_the_line_and_a_remedy(client, make, message):
    with pytest.raises(gpud.Error, match=message):
        client.push("net", make(), torch.randn(2, 4))
    assert client.models() == []


@pytest.mark.parametrize("function", [branch_on_size, lambda _, x: x.reshape(len(x), 2, 2)])
def test_rows_that_cannot_vary_are_fixed_aloud(client, function):
    net, x = Wrapped(function), torch.randn(3, 4)
    with pytest.warns(UserWarning, match="axis 0 of 'args_0' at 3") as caught:
        client.push("net", net, x)
    assert caught[0].filename == __file__
    assert_same(client.model("net")(x), net(x))
    with pytest.raises(gpud.InvalidError, match="expected"):
        client.model("net")(torch.randn(50, 4))


def test_an_axis_that_was_asked_to_vary_and_cannot_is_refused(client):
    net = Wrapped(lambda _, x: torch.stack([row.sum() for row in x]))
    with pytest.raises(gpud.UnsupportedError, match="a loop"):
        client.push("net", net, torch.randn(3, 4), dynamic_shapes=({0: "batch"},))


@pytest.mark.parametrize("kind", ["discrete", "multi-discrete", "box", "dictionary", "pixels"])
def test_policies_of_stable_baselines3_are_pushed_after_learning(client, kind):
    sb3, gym = pytest.importorskip("stable_baselines3"), pytest.importorskip("gymnasium")
    spaces = gym.spaces
    vector, discrete = spaces.Box(-1, 1, (4,)), spaces.Discrete(3)
    policy_kind, observations, actions = {
        "discrete": ("MlpPolicy", vector, discrete),
        "multi-discrete": ("MlpPolicy", vector, spaces.MultiDiscrete([3, 4])),
        "box": ("MlpPolicy", vector, spaces.Box(-1, 1, (2,))),
        "dictionary": (
            "MultiInputPolicy",
            spaces.Dict(at=vector, goal=spaces.Discrete(5)),
            discrete,
        ),
        "pixels": ("CnnPolicy", spaces.Box(0, 255, (3, 36, 36), np.uint8), discrete),
    }[kind]

    class Env(gym.Env):
        observation_space, action_space = observations, actions

        def reset(self, *, seed=None, options=None):
            return observations.sample(), {}

        def step(self, action):
            return observations.sample(), float(np.sum(action)), False, False, {}

    observations.seed(0)
    ppo = sb3.PPO(
        policy_kind, Env(), 1e-3, n_steps=32, batch_size=32, n_epochs=2, seed=0, device="cpu"
    )
    policy = ppo.learn(32).policy
    client.push("policy", policy, policy.obs_to_tensor(observations.sample())[0])
    ppo.learn(32)
    client.push("policy", policy)

    model, obs = client.model("policy"), observations.sample()
    draws, one = 1000 if kind == "pixels" else DRAWS, policy.obs_to_tensor(obs)[0]

    def repeated(tensor):
        return tensor.repeat_interleave(draws, 0)

    many = {k: repeated(v) for k, v in one.items()} if kind == "dictionary" else repeated(one)
    action, value, log_prob = model(many)
    expected_value, expected_log_prob, _ = policy.evaluate_actions(many, torch.as_tensor(action))
    assert_same((value, log_prob), (expected_value, expected_log_prob))
    distribution = policy.get_distribution(one).distribution
    if kind == "box":
        mean, deviation = distribution.mean.detach().numpy(), distribution.stddev.detach().numpy()
        assert_standard_normal((action - mean) / deviation)
    else:
        parts = distribution if kind == "multi-discrete" else [distribution]
        for column, part in zip(action.reshape(draws, -1).T, parts, strict=True):
            assert_drawn_from(column, part.probs[0])
    assert model(obs)[0].shape == actions.shape
    assert client.models()[0]["batching"] == "rows"
