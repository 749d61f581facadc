"""The single executor, which turns a Plan into quantized layers; its algorithms; and the adapter to Quark."""
