"""Hand-written reinforcement learning, in an environment that no library knows."""

import copy

import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional as F

from benchmarks.detection.kinds.trial import mlp, training, update, watch


class Balance:
    """Many poles at once. Each step that one stays up earns 1."""

    def __init__(self, count):
        self.state, self.age, self.returns = 0.1 * torch.randn(count, 2), torch.zeros(count), []

    def step(self, action):
        angle, speed = self.state.unbind(1)
        speed = speed + 0.1 * (2 * angle + (2 * action - 1)) + 0.02 * torch.randn_like(speed)
        following = torch.stack([angle + 0.1 * speed, speed], 1)
        self.age += 1
        fell = following[:, 0].abs() > 0.6
        ended = fell | (self.age >= 150)
        self.returns += self.age[ended].tolist()
        self.age[ended] = 0
        self.state = torch.where(ended[:, None], 0.1 * torch.randn_like(following), following)
        return following, fell.float(), ended.float()

    def report(self, monitor):
        if self.returns:
            monitor.log_metrics({"episode_return": sum(self.returns) / len(self.returns)})
        self.returns = []


@training("wrong_sign", "nan", "weights", "rate")
def actor_critic(trial):
    model = nn.ModuleDict({"policy": mlp(2, 32, 2, activation=nn.Tanh), "value": mlp(2, 64, 64, 1)})
    optimizer, poles = torch.optim.Adam(model.parameters(), trial.choose(2e-3, 5e-3)), Balance(32)
    with watch(model) as monitor:
        for _ in trial.steps(750):
            rows = []
            with torch.no_grad():
                for _ in range(5):
                    state, action = poles.state, F.gumbel_softmax(model.policy(poles.state)).argmax(1)
                    rows.append((state, action, poles.step(action)[2]))
                states, actions, ended = map(torch.stack, zip(*rows, strict=True))
                wanted = [model.value(poles.state)[:, 0]]
                for end in ended.flip(0):
                    wanted.insert(0, 1 + 0.98 * (1 - end) * wanted[0])
            error = torch.stack(wanted[:-1]) - model.value(states)[..., 0]
            advantage = error.detach() * (-1 if trial.has("wrong_sign") else 1)
            chance = Categorical(logits=model.policy(states), validate_args=False).log_prob(actions)
            monitor.log(update(optimizer, error.square().mean() / 2 - (advantage * chance).mean()))
            poles.report(monitor)
    return monitor.incidents()


@training("discount", "rate", "nan", "discount", "weights")
def dqn(trial):
    """It logs its loss alone. With a discount above 1, its values run away."""
    model, poles, memory = mlp(2, 64, 64, 2), Balance(8), torch.zeros(2400 * 8, 6)
    target, every = copy.deepcopy(model), trial.choose(10, 25)
    optimizer = torch.optim.Adam(model.parameters(), trial.choose(1e-3, 3e-3))
    with watch(model) as monitor:
        for step in trial.steps(2400):
            with torch.no_grad():
                state, explores = poles.state, torch.rand(8) < max(0.05, 1 - step / 600)
                action = torch.where(explores, torch.randint(2, (8,)), model(state).argmax(1))
                following, fell, _ = poles.step(action)
                memory[8 * step - 8 : 8 * step] = torch.column_stack([state, following, action, fell])
                rows, discount = (
                    memory[torch.randint(8 * step, (96,))],
                    1.3 if trial.has("discount") else 0.98,
                )
                wanted = 1 + discount * (1 - rows[:, 5]) * target(rows[:, 2:4]).amax(1)
            values = model(rows[:, :2]).gather(1, rows[:, 4:5].long())[:, 0]
            monitor.log(update(optimizer, F.mse_loss(values, wanted)))
            if step % every == 0:
                target.load_state_dict(model.state_dict())
    return monitor.incidents()
