"""Pushing PyTorch modules. These are skipped where torch is not installed."""

import numpy as np
import pytest

from binding import gpud

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn = torch.nn


class Net(nn.Module):
    """When new, its batch norms are equal; it also ties two weights, and has one it never uses."""

    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(
            *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()),
            *(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.Dropout(0.2)),
        )
        self.first, self.second, self.spare = (nn.Linear(36, 36) for _ in range(3))
        self.second.weight = self.first.weight
        self.scale = torch.linspace(1, 2, 36)

    def forward(self, x):
        hidden = self.first(self.tower(x).flatten(1)).tanh()
        return self.second(hidden) * self.scale, hidden.mean(1)


@pytest.fixture(scope="module")
def client(start_module_daemon):
    with gpud.connect(start_module_daemon().socket) as client:
        yield client


def assert_served(model, net):
    x = torch.randn(5, 2, 3, 3, requires_grad=True)
    for got, expected in zip(model(x), net.eval()(x), strict=True):
        np.testing.assert_allclose(got, expected.detach().numpy(), atol=1e-5, rtol=1e-4)
    net.train()


def test_a_module_with_batch_norm_is_pushed_new_and_then_trained(client, monkeypatch):
    torch.manual_seed(0)
    net = Net()
    before = {name: value.clone() for name, value in net.state_dict().items()}
    with pytest.raises(gpud.InvalidError, match="example"):
        client.push("net", net)
    client.push("net", net, torch.randn(2, 2, 3, 3))
    assert net.training
    assert all(torch.equal(value, before[name]) for name, value in net.state_dict().items())
    model = client.model("net")
    assert_served(model, net)

    with monkeypatch.context() as patch:
        patch.delattr(torch.onnx, "export")
        optimizer = torch.optim.Adam(net.parameters(), 0.05)
        for _ in range(3):
            optimizer.zero_grad()
            net(3 * torch.randn(16, 2, 3, 3) + 1)[0].square().mean().backward()
            optimizer.step()
            client.push("net", net, persist=False)
            assert_served(model, net)

    other = Net()
    client.push("net", other)
    assert_served(model, other)
    assert [entry["name"] for entry in client.models()] == ["net"]


def test_an_export_that_does_not_follow_the_weights_is_refused(client):
    class Hidden(nn.Linear):
        def forward(self, x):
            return x @ self.copied

        def train(self, mode=True):
            self.copied = self.weight.detach().T.clone()
            return super().train(mode)

    class Random(nn.Linear):
        def forward(self, x):
            return super().forward(x) + float(np.random.rand())

    for module in (Hidden(4, 4), Random(4, 4)):
        module.weight.data += 1
        with pytest.raises(gpud.UnsupportedError, match="away from the module's"):
            client.push("wrong", module, torch.randn(2, 4))
        with pytest.raises(gpud.NotFoundError):
            client.model("wrong")


def test_a_push_reaches_every_daemon_of_a_list(start_daemon):
    sockets, net = [str(start_daemon().socket) for _ in range(2)], Net()
    with gpud.connect(",".join(sockets)) as client:
        client.push("net", net, torch.randn(2, 2, 3, 3))
        net.first.bias.data += 1
        client.push("net", net)
    for socket in sockets:
        with gpud.connect(socket) as client:
            assert_served(client.model("net"), net)
            assert [entry["name"] for entry in client.models()] == ["net"]
