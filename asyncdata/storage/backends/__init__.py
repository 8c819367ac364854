"""One module for each way to reach a store. Each is imported when it is first needed."""
