"""Which tests a plain run takes. `make test-all` takes every one."""

import collections
import re

# Each case of a sweep compiles its own kernels, and the emulator compiles them twice. So a plain
# run takes every sixth CUDA case of these tests,
EMULATED = (
    "api/",
    "frontend/",
    "verify/test_diff",
    "schedules/test_choices",
    "compiler/export/test_found",
)
# and of these, whose other cases differ only in a dtype, a layout or a size, one in so many.
SAMPLED = {
    "api/test_aggregates.py::test_any_strides": 2,
    "api/test_aggregates.py::test_every_total": 3,
    "api/test_aggregates.py::test_no_total": 2,
    "api/test_aggregates.py::test_special": 8,
    "api/test_aggregates.py::test_sums_have": 2,
    "api/test_dtype_pairs.py::test_arithmetic": 3,
    "api/test_dtype_pairs.py::test_python_scalars_compare": 5,
    "api/test_dtype_pairs.py::test_six": 4,
    "api/test_exactness.py::test_false_identities_on_arrays": 2,
    "api/test_exactness.py::test_false_identities_on_te": 4,
    "api/test_exactness.py::test_random_trees_on_arrays": 2,
    "api/test_exactness.py::test_random_trees_on_te_tensors": 2,
    "api/test_lookups.py::test_bincount": 2,
    "api/test_lookups.py::test_isin_is": 3,
    "api/test_quantiles.py::test_q_outside_its_range": 2,
    "api/test_reductions.py::test_every_set_of_axes": 2,
    "cli/test_run_jobs.py::test_the_command_line": 2,
    "compiler/codegen/test_cuda_code.py::test_wide": 4,
    "compiler/export/test_found_lengths.py::test_no_choice": 4,
    "frontend/dispatch/test_dask.py::test_operators": 6,
    "frontend/dispatch/test_dask_faults.py::test_only": 6,
    "frontend/dispatch/test_dask_memory.py::test_each_block_is_loaded_once_and_few_are_held": 2,
    "frontend/stepwise/test_any_function.py::test_the_corpus": 24,
    "frontend/test_arithmetic.py::test_special_values": 2,
    "frontend/test_corners.py::test_as_numpy": 2,
    "frontend/test_corpus.py": 15,
    "frontend/test_functions.py::test_as_numpy": 4,
    "frontend/test_in_place.py::test_as_numpy": 3,
    "frontend/test_libraries.py::test_jax": 2,
    "frontend/test_libraries.py::test_torch": 2,
    "frontend/test_tensors.py::test_as_torch": 2,
    "frontend/test_views.py::test_arrays": 2,
    "frontend/test_views.py::test_compiled": 3,
    "interop/test_columns_unchanged.py::test_the_answer_is_the_librarys": 2,
    "interop/test_imitations.py::test_everyday_steps_are_not_refused": 2,
    "interop/test_imitations.py::test_numbers": 6,
    "interop/test_nulls.py::test_in_diff_a_null_matches_only_a_null": 2,
    "interop/test_nulls.py::test_operators": 3,
    "interop/test_times.py::test_dates": 2,
    "interop/test_torch_tensors.py::test_a_repeated_call_runs_no_python_of_the_route": 2,
    "interop/test_torch_tracing.py::test_an_exported_program_runs": 2,
    "ir/plan/test_found_lengths.py::test_each_call_has_its_own_length": 3,
    "ir/shapes/test_piecewise.py::test_dozens_of_steps": 2,
    "runtime/test_cuda_calls.py::test_every_tuned": 2,
    "schedules/test_choices.py::test_a_streamed_result_at_any_alignment": 2,
    "schedules/test_choices.py::test_no_valid": 8,
    "schedules/test_cuda_tiles.py::test_every_tile_gives_numpys_answer": 2,
    "schedules/test_other_loops.py::test_on_cuda": 2,
    "schedules/test_schedule.py::test_on_cuda": 3,
    "schedules/test_schedule.py::test_on_the_cpu": 3,
    "te/test_checks.py::test_a_check_holds": 6,
    "te/test_source_of_truth.py::test_every_statement_of_an_extern_stage_counts": 2,
    "te/test_te.py::test_every_other_operator": 2,
    "test_benchmarks.py::test_each_row_gives_numpys_answer_on_data_with_both_outcomes": 2,
    "verify/formats/test_mapping.py::test_arrays_are_read_only_and_outlive_the_mapping": 2,
    "verify/test_diff.py::test_every_figure": 4,
    "verify/test_divergence.py::test_planted_faults": 2,
    "verify/test_html.py::test_nothing_to_scale_by": 2,
    "verify/test_objects.py::test_values_and_objects_that_differ": 2,
    "verify/test_on_gpu.py::test_a_large_pair_is_read_again_only_if_its_ends_leave_something_": 2,
}
# Each test of these files starts a process, so it takes one in so many of all their cases,
BY_FILE = {"interop/test_cuda_holding.py": 3, "interop/test_cuda_graphs.py": 3}
# and it leaves these to the whole run.
LONG = (
    "api/test_layouts.py::test_more_than_2_to_the_31",
    "compiler/tuning/test_tune.py::test_a_machines_defaults",
    "compiler/tuning/test_tune.py::test_cuda_candidates",
    "frontend/dispatch/test_dask.py::test_arrays_made_with_query",
    "frontend/dispatch/test_dask_jobs.py::test_dask",
    "frontend/test_in_place.py::test_a_write_to_what_has_no",
    "interop/test_jax.py::test_sharded_arrays",
    "interop/test_torch_tracing.py::test_every_sort_of_call_under_vmap",
    "interop/test_torch_tracing.py::test_inductor_takes",
    "interop/test_torch_tracing.py::test_torch_is_never_imported_first",
    "ir/plan/test_families.py::test_random_layouts_in_turn",
    "ir/shapes/test_dims.py::test_every_answer_holds",
    "ir/test_reductions.py::test_a_row_and_a_function",
    "schedules/test_other_loops.py::test_on_the_cpu",
    "schedules/test_raising.py::test_an_error_keeps",
    "te/test_te_jobs.py::test_te_tensors_under",
)


def left_out(items):
    sweeps, left = collections.defaultdict(list), set()
    for item in items:
        name = item.nodeid.removeprefix("tests/")
        if name.startswith(LONG) or item.get_closest_marker("exhaustive"):
            left.add(item)
        elif step := BY_FILE.get(name.split("::")[0]):
            sweeps[item.path, 0, step].append(item)
        elif name.startswith(EMULATED) and re.search(r"[\[-]cuda[\]-]", item.name):
            sweeps[item.path, item.originalname, 0, 6].append(item)
        elif step := next((SAMPLED[n] for n in SAMPLED if name.startswith(n)), None):
            # From the second on, so that the two targets take different cases.
            sweeps[item.path, item.originalname, 1, step].append(item)
    for (*_, first, step), cases in sweeps.items():
        left |= {*cases} - {*(cases[first::step] or cases)}
    return left
