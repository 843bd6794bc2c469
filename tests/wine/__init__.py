"""Runs hotcold's Windows wheel under Wine, on Linux. All that only Wine needs is in this folder."""
