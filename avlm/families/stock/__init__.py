"""Any video model that transformers or a plug-in loads."""
