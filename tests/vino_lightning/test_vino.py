from dataclasses import replace

import pytest
import torch

from tests.helpers import BINARY, TASKS, random_bag
from vino_lightning import VinoNetwork
from vino_lightning.clips import Clips

PAPER = {"pooling": "tokens", "views": 1, "blend": 0.0, "dropout": 0.0}


def network(task=BINARY, seed=0, **options):
    torch.manual_seed(seed)
    return VinoNetwork(12, task, **{"width": 16, "clip_side": 2} | options).eval()


def test_spatial_clips_are_squares_of_neighbours():
    cells = torch.tensor([[0, 0], [2, 0], [1, 1], [3, 1], [0, 2]])
    assert Clips.spatial(cells, 2, torch.tensor([0, 0])).clip.tolist() == [0, 1, 0, 1, 2]
    clips = Clips.spatial(cells, 2, torch.tensor([1, 0]))
    assert clips.clip.tolist() == [0, 1, 1, 2, 3] and clips.filled.sum(1).tolist() == [1, 2, 1, 1]
    assert torch.equal(clips.unpack(clips.pack(cells.float())), cells.float())


def test_the_paper_form_equals_its_equations_clip_by_clip():
    model, bag = network(**PAPER), random_bag(323)
    patches, keys = model.embed(bag.features), (bag.cells // 2) @ torch.tensor([1, 100])
    tokens, scores = [], torch.zeros(323)
    for key in keys.unique():
        sequence = torch.cat([model.transformer.tokens, patches[keys == key]])
        normed = model.transformer.norm(sequence)
        sequence = model.transformer.out_norm(sequence + model.transformer.attention(normed, normed, normed)[0])
        tokens.append(sequence[:2])
        scores[keys == key] = model.instance_branch.head(sequence[2:])[:, 0].sigmoid()
    mean = torch.stack(tokens).mean(0)
    logits = torch.cat([head(token) for head, token in zip(model.bag_branch.heads, mean, strict=True)])
    output = model(bag)
    torch.testing.assert_close(output.logits.softmax(0), logits.softmax(0))
    torch.testing.assert_close(output.scores, torch.stack([1 - scores, scores], 1))


@pytest.mark.parametrize("task", TASKS)
def test_the_order_of_patches_means_nothing(task):
    model, bag, order = network(task), random_bag(40), torch.randperm(40)
    output, shuffled = model(bag), model(bag.take(order))
    torch.testing.assert_close(shuffled.logits, output.logits)
    torch.testing.assert_close(shuffled.scores, output.scores[order])


def test_the_pilots_slide_logit_sends_a_gradient_to_the_features():
    model, bag = network(), random_bag(40)
    pilot = model.fitted.pilot
    pilot.whitening.fit(bag.features)
    for buffer in (pilot.directions, pilot.slope, pilot.trust):
        buffer.fill_(0.5)
    (gradient,) = torch.autograd.grad(
        model(replace(bag, features=bag.features.requires_grad_())).logits[1], bag.features
    )
    assert gradient.norm(dim=1).min() > 0


def test_random_clips_need_no_coordinates_and_repeat_in_evaluation():
    model, bag = network(clips="random"), replace(random_bag(40), coords=None)
    assert torch.equal(model(bag).scores, model(bag).scores)


@pytest.mark.parametrize("seed", range(6))
def test_the_paper_forms_heatmap_is_not_inverted(seed):
    def planted(number):
        bag = random_bag(36, seed=number)
        bag.features[:4, :3] += 3 * (number % 2)
        return bag

    model = network(seed=seed, **PAPER).train()
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for number in range(200):
        optimizer.zero_grad()
        sum(model.losses(model(planted(number)), torch.eye(2)[number % 2]).values()).backward()
        optimizer.step()
    scores = torch.stack([model.eval()(planted(number)).scores[:, 1] for number in range(1001, 1021, 2)])
    assert scores[:, :4].mean() > scores[:, 4:].mean() + 0.3
