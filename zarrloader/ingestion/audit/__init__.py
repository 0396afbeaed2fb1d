"""The audit of the files that a plan passes over: could they be samples, labels or splits?"""
