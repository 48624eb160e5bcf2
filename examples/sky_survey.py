"""Classify the sources in many catalogue files, and count them by galactic latitude.

The model is trained once, in the driver, and travels to each job once. It needs scikit-learn,
astropy and pandas. The catalogues are simulated: stars crowd toward the plane of the Milky Way,
whose dust hides the quasars behind it.
"""

import argparse
import functools
from pathlib import Path

import numpy as np
import pandas as pd
from astropy.coordinates import SkyCoord
from sklearn.ensemble import RandomForestClassifier

import drmaapool

FEATURES = ["u_g", "g_r", "proper_motion"]
LATITUDES = [0, 10, 30, 60, 90]


def simulate(seed, size=2000):
    rng = np.random.default_rng(seed)
    is_star = rng.random(size) < 0.7
    height = np.where(is_star, rng.random(size) ** 3, rng.uniform(0.2, 1, size))
    latitude = np.arcsin(height) * rng.choice([-1, 1], size)
    sky = SkyCoord(rng.uniform(0, 2 * np.pi, size), latitude, unit="rad", frame="galactic").icrs
    return pd.DataFrame(
        {
            "ra": sky.ra.deg,
            "dec": sky.dec.deg,
            "u_g": rng.normal(np.where(is_star, 1.4, 0.2), 0.3),
            "g_r": rng.normal(np.where(is_star, 0.6, 0.2), 0.25),
            "proper_motion": rng.rayleigh(np.where(is_star, 8, 1)),
            "kind": np.where(is_star, "star", "quasar"),
        }
    )


def census(model, path):
    sources = pd.read_csv(path)
    latitude = SkyCoord(sources.ra, sources.dec, unit="deg").galactic.b.deg
    band = pd.cut(np.abs(latitude), LATITUDES)
    kind = model.predict(sources[FEATURES])
    return pd.crosstab(band, kind, rownames=["latitude"], colnames=["kind"], dropna=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=40, help="how many catalogues to simulate")
    args = parser.parse_args()

    Path("catalogues").mkdir(exist_ok=True)
    paths = [Path("catalogues", f"{number:03}.csv") for number in range(args.files)]
    for number, path in enumerate(paths, 1):
        simulate(number).drop(columns="kind").to_csv(path, index=False)

    labelled = simulate(0)
    model = RandomForestClassifier(50, random_state=0).fit(labelled[FEATURES], labelled.kind)

    with drmaapool.Pool(2, memory="2GB") as pool:
        tables = pool.map(functools.partial(census, model), paths)
    total = pd.concat(tables).groupby("latitude", observed=False).sum()
    total.to_csv("census.csv")
    print(total)


if __name__ == "__main__":
    main()
