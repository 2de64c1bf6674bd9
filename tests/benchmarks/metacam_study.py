"""MetaCAM against its members and a random map, all given the same adaptive thresholding."""

import torch

from captum_vtcav import MetaCAMEnsemble
from captum_vtcav.results import mean_and_interval
from tests.benchmarks.common import arguments, photos, pretrained

options = arguments(__doc__, per_class=6)
model, transform = pretrained("resnet50")
x, labels = photos(options.data, transform, options.per_class)
results = [
    MetaCAMEnsemble(model, "layer4", seed=index).explain(x[index, None], label, progress=False)
    for index, label in enumerate(labels)
]


def column(name, field):
    return torch.cat([field(result.tuned[name]) for result in results])


def summary(values):
    mean, (_, high) = mean_and_interval(values, (-2, 2))
    return f"{mean:.3f} ± {high - mean:.3f}"


print(
    "| Map | Whole map | Together | MetaCAM less this | Random ties | MetaCAM less this | k = 100 |"
)
for name in results[0].tuned:
    cells = [name, summary(column(name, lambda tuned: tuned.curves[:, -1]))]
    for field in lambda tuned: tuned.score_together, lambda tuned: tuned.score:
        cells += [
            summary(column(name, field)),
            summary(column("MetaCAM", field) - column(name, field)),
        ]
    cells.append(str(int(column(name, lambda tuned: tuned.k == 100).sum())))
    print("|", " | ".join(cells), "|")
for rule in "road_together", "road_random_ties":
    tables = [result.to_frame().set_index("method")[rule] for result in results]
    wins = sum(table["MetaCAM"] > table.drop("MetaCAM").max() for table in tables)
    print(f"{rule}: MetaCAM is best on {wins} of {len(results)} photos")
