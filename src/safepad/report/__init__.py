"""What an audit returns, raises and warns, and how a report prints itself."""

from safepad.report.exceptions import SafePadError, SafePadWarning
from safepad.report.findings import Finding, Report
from safepad.report.old_pickles import provide_report_classes

__all__ = ["Finding", "Report", "SafePadError", "SafePadWarning"]

provide_report_classes()
