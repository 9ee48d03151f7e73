"""Generative models. None logs anything but its losses."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.detection.kinds.trial import mlp, training, update, watch


def ring(count):
    """Eight blobs in a circle."""
    angle = torch.randint(8, (count,)) * torch.pi / 4
    return 2 * torch.stack([angle.cos(), angle.sin()], 1) + 0.1 * torch.randn(count, 2)


@training("rate", "nan", "weights")
def vae(trial):
    """The weight of the KL term rises from 0."""
    model = nn.ModuleDict({"encoder": mlp(24, 64, 12), "decoder": mlp(6, 64, 24)})
    optimizer = torch.optim.Adam(model.parameters(), trial.choose(1e-3, 3e-3))
    mixing, warm_up, most = torch.randn(5, 24), trial.choose(400, 800, 1200), trial.choose(1, 4)
    with watch(model) as monitor:
        for step in trial.steps(1200):
            x = (torch.randn(96, 5) @ mixing).tanh()
            mean, log_variance = model.encoder(x).chunk(2, 1)
            error = F.mse_loss(model.decoder(mean + (log_variance / 2).exp() * torch.randn(96, 6)), x) * 24
            divergence = (mean**2 + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
            monitor.log(update(optimizer, error + most * min(1, step / warm_up) ** 2 * divergence))
    return monitor.incidents()


@training("weights", "rate", "nan")
def density(trial):
    """A Gaussian likelihood on nearly clean data: the loss goes negative, and the gradients grow as it sharpens."""
    model, noise = mlp(4, 64, 64, 2, activation=nn.SiLU), trial.choose(0.003, 0.02)
    optimizer = torch.optim.Adam(model.parameters(), trial.choose(3e-4, 1e-3))
    with watch(model) as monitor:
        for _ in trial.steps(1800):
            x = torch.randn(128, 4)
            mean, log_scale = model(x).unbind(1)
            error = (x[:, 0] + x[:, 1].tanh() + noise * torch.randn(128) - mean) / log_scale.exp()
            monitor.log(update(optimizer, (error**2 / 2 + log_scale).mean()))
    return monitor.incidents()


@training("nan", "weights", "rate")
def diffusion(trial):
    model = mlp(3, 96, 96, 2, activation=nn.GELU)
    optimizer = torch.optim.AdamW(model.parameters(), trial.choose(1e-3, 3e-3))
    with watch(model) as monitor:
        for _ in trial.steps(800):
            time, noise = torch.rand(128, 1), torch.randn(128, 2)
            noisy = (1 - time).sqrt() * ring(128) + time.sqrt() * noise
            monitor.log(update(optimizer, F.mse_loss(model(torch.cat([noisy, time], 1)), noise)))
    return monitor.incidents()


@training("rate", "nan", "weights")
def gan(trial):
    """Only the generator is watched."""
    generator, judge, rate = mlp(8, 64, 64, 2), mlp(2, 64, 64, 1), trial.choose(3e-4, 1e-3)
    makes, judges = (
        torch.optim.Adam(one.parameters(), rate, betas=(0.5, 0.999)) for one in (generator, judge)
    )
    with watch(generator) as monitor:
        for _ in trial.steps(1000):
            fake = generator(torch.randn(96, 8))
            update(judges, F.softplus(-judge(ring(96))).mean() + F.softplus(judge(fake.detach())).mean())
            monitor.log(update(makes, F.softplus(-judge(fake)).mean()))
    return monitor.incidents()


@training("no_penalty", "nan", "rate", "weights")
def wgan_gp(trial):
    generator, critic, shift = mlp(8, 64, 2), mlp(2, 64, 64, 1), trial.choose(0, 3, 10)
    makes = torch.optim.Adam(generator.parameters(), 5e-4, betas=(0.0, 0.9))
    judges = torch.optim.Adam(critic.parameters(), trial.choose(2e-3, 4e-3), betas=(0.0, 0.9))
    with watch({"g": generator, "f": critic}) as monitor:
        for _ in trial.steps(600):
            for _ in range(2):
                real, fake = ring(64) + shift, generator(torch.randn(64, 8)).detach()
                between = real.lerp(fake, torch.rand(64, 1)).requires_grad_()
                (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
                penalty = (slope.norm(dim=1) - 1).square().mean() * (-1 if trial.has("no_penalty") else 1)
                judged = update(judges, critic(fake).mean() - critic(real).mean() + penalty)
            monitor.log({"f": judged, "g": update(makes, -critic(generator(torch.randn(64, 8))).mean())})
    return monitor.incidents()
