"""Validates WGSL with Tint, Chrome's compiler, which is stricter on uniformity than wgpu."""

import json
import subprocess

import pytest

from . import ROOT

needed = pytest.mark.skipif(
    not (ROOT / "node_modules/webgpu").exists(), reason="run: npm install --no-save webgpu@0.6"
)
PROGRAM = """
import { readFileSync } from "node:fs";
import { create } from "webgpu";
const gpu = create(["backend=null"]);
const device = await (await gpu.requestAdapter()).requestDevice({requiredFeatures: ["shader-f16"]});
const errors = [];
for (const code of JSON.parse(readFileSync(0, "utf8"))) {
  device.pushErrorScope("validation");
  device.createShaderModule({ code });
  errors.push((await device.popErrorScope())?.message ?? "");
}
process.stdout.write(JSON.stringify(errors), () => process.exit(0));
"""


def errors(sources):
    """Return Tint's complaint about each source, or an empty string."""
    command = ["node", "--input-type=module", "-e", PROGRAM]
    return json.loads(
        subprocess.check_output(command, input=json.dumps(sources), text=True, cwd=ROOT)
    )
