import os

from drmaapool.submit.record import remove_folders


def test_the_folder_goes_though_a_job_writes_in_it_meanwhile(tmp_path, monkeypatch):
    records = tmp_path / "pool" / "records"
    records.mkdir(parents=True)

    def after_a_late_write(*arguments, **keywords):
        monkeypatch.undo()
        (records / "7_1").write_text("143\n")
        os.rmdir(*arguments, **keywords)

    monkeypatch.setattr(os, "rmdir", after_a_late_write)
    remove_folders(str(records.parent), [])
    assert not records.parent.exists()
