"""Run a Java program on each FASTA file, and gather its tables in one CSV file.

Kill it at any time and run it again: only the missing files are searched, and the output is the
same. It needs pandas and a JDK. Without files, it makes up some random genomes.
"""

import argparse
import functools
import io
import random
import shlex
import subprocess
from pathlib import Path

import pandas as pd

import drmaapool

# Left to itself, a JVM reserves gigabytes that it never touches. Grid Engine's memory limit counts
# those, and the JVM does not start. Try --java-options="" there to see the error.
MODEST_JVM = (
    "-Xmx256m -XX:CompressedClassSpaceSize=64m -XX:ReservedCodeCacheSize=32m -XX:+UseSerialGC"
)


def find_orfs(java, path):
    printed = subprocess.run([*java, path], stdout=subprocess.PIPE, text=True, check=True).stdout
    return pd.read_csv(io.StringIO(printed), converters={"sequence": str}).assign(file=path)


def make_genomes(folder, count=12, length=100_000):
    folder.mkdir(exist_ok=True)
    for number in range(count):
        path = folder / f"genome-{number:02}.fasta"
        bases = "".join(random.Random(number).choices("ACGT", k=length))
        path.write_text(f">random-{number}\n{bases}\n")
        yield str(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", metavar="FASTA")
    parser.add_argument("--output", default="orfs.csv")
    parser.add_argument("--java-options", default=MODEST_JVM)
    args = parser.parse_args()
    files = args.files or list(make_genomes(Path("genomes")))

    source = Path(__file__).with_name("FindOrfs.java")
    subprocess.run(["javac", "-d", "classes", source], check=True)
    java = ["java", *shlex.split(args.java_options), "-cp", "classes", "FindOrfs"]
    search = functools.partial(find_orfs, java)

    # glibc reserves another 64 MB for each of the JVM's threads, unless it is told not to.
    with (
        drmaapool.Pool(2, memory="1500MB", env={"MALLOC_ARENA_MAX": 2}) as pool,
        open(args.output, "w", newline="") as output,
    ):
        frames = pool.imap(search, files, checkpoint=f"{args.output}.checkpoint")
        for path, frame in zip(files, frames, strict=True):
            frame.to_csv(output, header=output.tell() == 0, index=False)
            print(f"{path}: {len(frame)} open reading frames", flush=True)
        searched = pool.report().done
    print(f"Wrote {args.output}: {searched} searched, {len(files) - searched} from the checkpoint.")


if __name__ == "__main__":
    main()
