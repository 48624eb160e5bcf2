"""Diagnose machines from recordings of their vibration, in three stages that follow their files.

gzip unpacks each recording, NumPy takes its spectrum, and a shared model names the machine's state.
Edit, add or delete a file and run it again: only what depends on that file runs. It needs NumPy.
The first run simulates the recordings, a few of them damaged, and the model.
"""

import argparse
import csv
import functools
import gzip
import subprocess
from pathlib import Path

import numpy as np

import drmaapool
from drmaapool import Checkpoint

RECORDINGS, WORK, MODEL = Path("recordings"), Path("work"), Path("model.npz")
SAMPLES = 512
# The frequency at which a machine in each state vibrates, in cycles per recording.
STATES = {"sound": 20, "unbalanced": 45, "worn": 110}


def table_path(recording):
    return WORK / recording.stem


def spectrum_path(table):
    return table.with_suffix(".npy")


def unpack(recording):
    with table_path(recording).open("wb") as table:
        done = subprocess.run(["gzip", "-dc", recording], stdout=table, stderr=subprocess.PIPE)
    if done.returncode:
        raise OSError(done.stderr.decode(errors="replace").strip())
    return table_path(recording)


def transform(table):
    np.save(spectrum_path(table), spectrum_of(np.loadtxt(table)))
    return spectrum_path(table)


def diagnose(model, spectrum):
    return str(model["states"][np.argmax(model["spectra"] @ np.load(spectrum))])


def spectrum_of(signal):
    amplitudes = np.abs(np.fft.rfft(signal, SAMPLES))
    return amplitudes / np.linalg.norm(amplitudes)


def simulate(state, rng):
    cycles = (STATES[state] + rng.normal(0, 2)) * np.arange(SAMPLES) / SAMPLES
    return np.sin(2 * np.pi * cycles) + rng.normal(0, 0.5, SAMPLES)


def make_recordings(count, rng):
    RECORDINGS.mkdir()
    for number in range(count):
        signal = simulate(list(STATES)[number % len(STATES)], rng)
        text = "".join(f"{value:.3f}\n" for value in signal)
        if number % 100 == 57:
            text += "sensor offline\n"
        packed = gzip.compress(text.encode())
        if number % 100 == 13:
            packed = packed[:200]
        (RECORDINGS / f"{number:03}.txt.gz").write_bytes(packed)


def make_model(rng):
    states = list(STATES) * 1000
    np.savez(MODEL, states=states, spectra=[spectrum_of(simulate(each, rng)) for each in states])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=300, help="how many recordings to simulate")
    args = parser.parse_args()
    if not RECORDINGS.exists():
        make_recordings(args.files, np.random.default_rng(0))
    if not MODEL.exists():
        make_model(np.random.default_rng(1))
    recordings = sorted(RECORDINGS.glob("*.gz"))

    with drmaapool.Pool(2, workers_per_job=2, memory="1GB") as pool:

        def stage(name, function, paths, outputs=None):
            checkpoint = Checkpoint(
                WORK / f"{name}.checkpoint", inputs=lambda path: path, outputs=outputs
            )
            return pool.imap(function, paths, errors="return", checkpoint=checkpoint)

        model = pool.put(dict(np.load(MODEL)))
        tables = stage("unpack", unpack, recordings, table_path)
        spectra = stage("transform", transform, tables, spectrum_path)
        states = list(stage("diagnose", functools.partial(diagnose, model), spectra))

    with open("states.csv", "w", newline="") as file:
        table = csv.writer(file)
        for recording, state in zip(recordings, states, strict=True):
            if isinstance(state, Exception):
                print(f"{recording} failed in {drmaapool.failure_of(state).function}: {state}")
            else:
                table.writerow([recording, state])
    for each in pool.report().maps:
        print(f"{each.function}: {each.done} done, {each.restored} stored, {each.failed} failed")
    print("Wrote states.csv.")


if __name__ == "__main__":
    main()
