import os

from drmaapool.submit.record import remove_folders


def test_the_folder_goes_though_a_job_writes_in_it_meanwhile(tmp_path, monkeypatch):
    records = tmp_path / "pool" / "records"
    records.mkdir(parents=True)
    rmdir, late = os.rmdir, ["7_1"]

    def after_a_late_write(*arguments, **keywords):
        if late:
            (records / late.pop()).write_text("143\n")
        rmdir(*arguments, **keywords)

    monkeypatch.setattr(os, "rmdir", after_a_late_write)
    remove_folders(str(records.parent), [])
    assert not records.parent.exists()
