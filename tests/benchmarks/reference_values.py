"""Compare with the data folder's expected-resnet18.json, made by a plain implementation."""

import json

from captum_vtcav import ConceptAttribution, VisualTCAV
from tests.benchmarks.common import CONCEPTS, arguments, load, pretrained, texture_cavs

data = arguments(__doc__).data
expected = json.loads((data / "expected-resnet18.json").read_text())
model, transform = pretrained("resnet18")
cavs = texture_cavs(data, "resnet18", list(expected["cavs"]))

relative = [
    abs(found / values[key] - 1)
    for layer, concepts in expected["cavs"].items()
    for concept, values in concepts.items()
    for cav in [cavs[layer, concept]]
    for key, found in [
        ("direction_norm", cav.direction.norm().item()),
        ("lower", cav.lower),
        ("upper", cav.upper),
    ]
]
absolute = []
for layer, cases in expected["local"].items():
    for file, case in cases.items():
        x = load([data / "classes" / file], transform)
        found = ConceptAttribution(model, layer, cavs).score(x, case["target"], n_steps=300)[0]
        absolute += [abs(found[i] - case["scores"][name]) for i, name in enumerate(CONCEPTS)]
for layer, cases in expected["global"].items():
    for folder, case in cases.items():
        result = VisualTCAV(model, cavs).explain_global(
            data / "classes" / folder, case["target"], transform, layers=[layer], n_steps=300
        )
        absolute += [abs(result.mean[0, i] - case["mean"][name]) for i, name in enumerate(CONCEPTS)]
print(f"{len(relative)} bounds and norms: worst relative error {max(relative):.1e}")
print(f"{len(absolute)} scores: worst absolute error {max(absolute):.1e}")
