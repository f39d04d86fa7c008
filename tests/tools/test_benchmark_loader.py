from tools import benchmark_loader


def test_both_streams_report_a_rate_and_a_cost(scenes, capsys):
    options = "--size 64 48 --workers 0 --batches 1 --object-bank"
    benchmark_loader.main([str(scenes["labeled"]), "--images", str(scenes["images"]), *options.split()])
    worker_count, *values = map(float, capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | "))
    assert worker_count == 0 and len(values) == 4 and min(values) > 0
