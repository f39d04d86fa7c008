from tools.benchmark_speed import print_report
from tools.speed.measure import count_syncs, measure_implementation


def test_sync_count_is_independent_of_batch_size():
    assert count_syncs("semidet", "smoke") == count_syncs("semidet", "smoke", copies=4) <= 10
    assert count_syncs("plain", "smoke", copies=4) > 2 * count_syncs("plain", "smoke")


def test_benchmark_times_steps_with_pseudo_boxes(capsys):
    results = {
        (name, "float32"): [measure_implementation(name, "smoke", "cpu", "float32", 1)]
        for name in ("semidet", "plain")
    }
    print_report("smoke", results)
    assert all(result["pseudo_boxes"] >= 1 for (result,) in results.values())
    assert capsys.readouterr().out.count("x plain float32") == 2
