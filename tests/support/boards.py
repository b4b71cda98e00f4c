"""The files of three Jetsons, with figures from captures of idle boards."""

_RELEASE = (
    "# R{} (release), REVISION: {}, GCID: 1, BOARD: generic, EABI: aarch64\n# KERNEL_VARIANT: oot\n"
)
_AGX_ORIN = {
    "model": "NVIDIA Jetson AGX Orin Developer Kit",
    "compatible": ["nvidia,p3737-0000+p3701-0005", "nvidia,p3701-0005", "nvidia,tegra234"],
    "release": (36, "4.3"),
    "modes": ["MAXN", "MODE_15W"],
    "gpu": "17000000.gpu",
    "chips": {
        "1-0040": {"VDD_GPU_SOC": 2399, "VDD_CPU_CV": 400, "VIN_SYS_5V0": 4032},
        "1-0041": {"NC": 999, "VDDQ_VDD2_1V8AO": 301},
    },
}
_ORIN_NANO = _AGX_ORIN | {
    "model": "NVIDIA Jetson Orin Nano Engineering Reference Developer Kit Super",
    "compatible": ["nvidia,p3768-0000+p3767-0005-super", "nvidia,p3767-0005", "nvidia,tegra234"],
    "modes": ["15W", "25W"],
    "chips": {"1-0040": {"VDD_IN": 5000, "VDD_CPU_GPU_CV": 600, "VDD_SOC": 1400}},
}
_THOR = {
    "model": "NVIDIA Jetson AGX Thor Developer Kit",
    "compatible": ["nvidia,p4071-0000+p3834-0008", "nvidia,p3834-0008", "nvidia,tegra264"],
    "release": (38, "2.0"),
    "modes": ["MAXN", "120W"],
    "gpu": "gpu-gpc-0",
    "chips": {"2-0040": {"VDD_GPU": 1962, "VDD_CPU_SOC_MSS": 5887, "VIN_SYS_5V0": 5635}},
    "vin": 19780,
}
BOARDS = {"agx-orin": _AGX_ORIN, "orin-nano": _ORIN_NANO, "thor": _THOR}

ZONE = "sys/class/thermal/thermal_zone0/temp"
BRAKE = "sys/class/thermal/cooling_device1/cur_state"
OVERCURRENT = "sys/class/hwmon/hwmon9/oc3_event_cnt"


def write(root, files):
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "next").write_text(f"{value}\n")
        (root / "next").replace(root / name)


def make_tree(root, name):
    board = BOARDS[name]
    modes = (f"< POWER_MODEL ID={n} NAME={mode} >" for n, mode in enumerate(board["modes"]))
    files = {
        "proc/device-tree/model": board["model"] + "\0",
        "proc/device-tree/compatible": "\0".join(board["compatible"]),
        "proc/meminfo": "MemTotal: 8000000 kB\nMemFree: 100000 kB\nMemAvailable: 6000000 kB",
        "etc/nv_tegra_release": _RELEASE.format(*board["release"]),
        "etc/nvpmodel.conf": "\n".join(["# < POWER_MODEL ID=0 NAME=OLD >", *modes]),
        "var/lib/nvpmodel/status": "pmode:0000",
        f"sys/class/devfreq/{board['gpu']}/cur_freq": 306_000_000,
        "sys/class/thermal/thermal_zone0/type": "tj-thermal",
        ZONE: 48_500,
        "sys/class/thermal/thermal_zone1/type": "gpu-thermal",
        "sys/class/thermal/thermal_zone1/temp": -256_000,
        "sys/class/thermal/cooling_device0/type": "pwm-fan",
        "sys/class/thermal/cooling_device0/cur_state": 2,
        "sys/class/thermal/cooling_device1/type": "cpufreq-cpu0",
        BRAKE: 0,
        "sys/class/hwmon/hwmon9/name": "soctherm_oc",
        OVERCURRENT: 0,
    }
    for number, (address, rails) in enumerate(board["chips"].items(), 3):
        chip = f"sys/bus/i2c/drivers/ina3221/{address}/hwmon/hwmon{number}"
        files |= {f"{chip}/in7_label": "sum of shunt voltages", f"{chip}/in7_input": 900}
        for n, (label, milliwatts) in enumerate(rails.items(), 1):
            files |= {f"{chip}/in{n}_label": label, f"{chip}/in{n}_input": 1000}
            files[f"{chip}/curr{n}_input"] = milliwatts
    if "vin" in board:
        files["sys/bus/i2c/drivers/ina238/2-0044/hwmon/hwmon5/power1_input"] = 1000 * board["vin"]
    write(root, files)
    return root
