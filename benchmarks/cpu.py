"""Run the CPU benchmarks: python benchmarks/cpu.py [PART...]"""

import argparse
import os
import tempfile
from pathlib import Path

import common
from batch_sizes import measure_batch_sizes
from inference import measure_export_latency
from listing import measure_listing_time
from localisation import measure_localization
from scale import (
    measure_backbone_interfaces,
    measure_backbone_memory,
    measure_image_loading,
    measure_interfaces,
    measure_peak_memory,
)
from training import compare_with_torch, measure_fraction_of_peak, measure_throughput, measure_time_to_accuracy

# The docs cite these names. Each function takes an empty temporary directory.
PARTS = {
    "throughput": measure_throughput,
    "against_torch": compare_with_torch,
    "share_of_peak": measure_fraction_of_peak,
    "time_to_accuracy": measure_time_to_accuracy,
    "exports": measure_export_latency,
    "batch_sizes": measure_batch_sizes,
    "listing": measure_listing_time,
    "loading": measure_image_loading,
    "memory": measure_peak_memory,
    "photo_memory": measure_backbone_memory,
    "interfaces": measure_interfaces,
    "photo_interfaces": measure_backbone_interfaces,
    "localisation": measure_localization,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", choices=list(PARTS), metavar="PART", help="any of %(choices)s; the default is all"
    )
    part_names = parser.parse_args().parts or PARTS
    common.print_system_info()
    for part_name in part_names:
        print(f"\n== {part_name}", flush=True)
        with tempfile.TemporaryDirectory() as temporary_directory:
            for environment in (os.environ, common.CHILD_ENVIRONMENT):
                environment.update(NIN_CACHE_DIR=f"{temporary_directory}/cache", CUDA_VISIBLE_DEVICES="-1")
            PARTS[part_name](Path(temporary_directory))


if __name__ == "__main__":
    main()
