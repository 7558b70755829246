# EC2 Linux on-demand prices in us-east-1, dollars an hour, as listed on 2026-01-19.
# IncludedScratch (50 GB a vCPU, free) and DriverVersion are assumed. Arvados forbids dots in type names.
Clusters:
  zzzzz:
    Containers:
      CloudVMs:
        MaxInstances: 64 # Dispatch.MaxPricePerHour caps the dollars too
    InstanceTypes:
      c6i_large: {ProviderType: c6i.large, VCPUs: 2, RAM: 4GiB, IncludedScratch: 100GB, Price: 0.085}
      c6i_xlarge: {ProviderType: c6i.xlarge, VCPUs: 4, RAM: 8GiB, IncludedScratch: 200GB, Price: 0.17}
      c6i_2xlarge: {ProviderType: c6i.2xlarge, VCPUs: 8, RAM: 16GiB, IncludedScratch: 400GB, Price: 0.34}
      c6i_4xlarge: {ProviderType: c6i.4xlarge, VCPUs: 16, RAM: 32GiB, IncludedScratch: 800GB, Price: 0.68}
      c6i_8xlarge: {ProviderType: c6i.8xlarge, VCPUs: 32, RAM: 64GiB, IncludedScratch: 1600GB, Price: 1.36}
      c6i_12xlarge: {ProviderType: c6i.12xlarge, VCPUs: 48, RAM: 96GiB, IncludedScratch: 2400GB, Price: 2.04}
      c6i_16xlarge: {ProviderType: c6i.16xlarge, VCPUs: 64, RAM: 128GiB, IncludedScratch: 3200GB, Price: 2.72}
      m6i_large: {ProviderType: m6i.large, VCPUs: 2, RAM: 8GiB, IncludedScratch: 100GB, Price: 0.096}
      m6i_xlarge: {ProviderType: m6i.xlarge, VCPUs: 4, RAM: 16GiB, IncludedScratch: 200GB, Price: 0.192}
      m6i_2xlarge: {ProviderType: m6i.2xlarge, VCPUs: 8, RAM: 32GiB, IncludedScratch: 400GB, Price: 0.384}
      m6i_4xlarge: {ProviderType: m6i.4xlarge, VCPUs: 16, RAM: 64GiB, IncludedScratch: 800GB, Price: 0.768}
      m6i_8xlarge: {ProviderType: m6i.8xlarge, VCPUs: 32, RAM: 128GiB, IncludedScratch: 1600GB, Price: 1.536}
      m6i_12xlarge: {ProviderType: m6i.12xlarge, VCPUs: 48, RAM: 192GiB, IncludedScratch: 2400GB, Price: 2.304}
      m6i_16xlarge: {ProviderType: m6i.16xlarge, VCPUs: 64, RAM: 256GiB, IncludedScratch: 3200GB, Price: 3.072}
      r6i_large: {ProviderType: r6i.large, VCPUs: 2, RAM: 16GiB, IncludedScratch: 100GB, Price: 0.126}
      r6i_xlarge: {ProviderType: r6i.xlarge, VCPUs: 4, RAM: 32GiB, IncludedScratch: 200GB, Price: 0.252}
      r6i_2xlarge: {ProviderType: r6i.2xlarge, VCPUs: 8, RAM: 64GiB, IncludedScratch: 400GB, Price: 0.504}
      r6i_4xlarge: {ProviderType: r6i.4xlarge, VCPUs: 16, RAM: 128GiB, IncludedScratch: 800GB, Price: 1.008}
      r6i_8xlarge: {ProviderType: r6i.8xlarge, VCPUs: 32, RAM: 256GiB, IncludedScratch: 1600GB, Price: 2.016}
      r6i_12xlarge: {ProviderType: r6i.12xlarge, VCPUs: 48, RAM: 384GiB, IncludedScratch: 2400GB, Price: 3.024}
      r6i_16xlarge: {ProviderType: r6i.16xlarge, VCPUs: 64, RAM: 512GiB, IncludedScratch: 3200GB, Price: 4.032}
      g4dn_xlarge: {ProviderType: g4dn.xlarge, VCPUs: 4, RAM: 16GiB, IncludedScratch: 200GB, Price: 0.526,
        GPU: {Stack: cuda, DriverVersion: "12.4", HardwareTarget: "7.5", DeviceCount: 1, VRAM: 16GiB}}
      g4dn_2xlarge: {ProviderType: g4dn.2xlarge, VCPUs: 8, RAM: 32GiB, IncludedScratch: 400GB, Price: 0.752,
        GPU: {Stack: cuda, DriverVersion: "12.4", HardwareTarget: "7.5", DeviceCount: 1, VRAM: 16GiB}}
      g4dn_4xlarge: {ProviderType: g4dn.4xlarge, VCPUs: 16, RAM: 64GiB, IncludedScratch: 800GB, Price: 1.204,
        GPU: {Stack: cuda, DriverVersion: "12.4", HardwareTarget: "7.5", DeviceCount: 1, VRAM: 16GiB}}
      g4dn_8xlarge: {ProviderType: g4dn.8xlarge, VCPUs: 32, RAM: 128GiB, IncludedScratch: 1600GB, Price: 2.176,
        GPU: {Stack: cuda, DriverVersion: "12.4", HardwareTarget: "7.5", DeviceCount: 1, VRAM: 16GiB}}
      g4dn_12xlarge: {ProviderType: g4dn.12xlarge, VCPUs: 48, RAM: 192GiB, IncludedScratch: 2400GB, Price: 3.912,
        GPU: {Stack: cuda, DriverVersion: "12.4", HardwareTarget: "7.5", DeviceCount: 4, VRAM: 16GiB}}
      g4dn_metal: {ProviderType: g4dn.metal, VCPUs: 96, RAM: 384GiB, IncludedScratch: 4800GB, Price: 7.824,
        GPU: {Stack: cuda, DriverVersion: "12.4", HardwareTarget: "7.5", DeviceCount: 8, VRAM: 16GiB}}
      g5_xlarge: {ProviderType: g5.xlarge, VCPUs: 4, RAM: 16GiB, IncludedScratch: 200GB, Price: 1.006,
        GPU: {Stack: cuda, DriverVersion: "12.4", HardwareTarget: "8.6", DeviceCount: 1, VRAM: 24GiB}}
      g5_4xlarge: {ProviderType: g5.4xlarge, VCPUs: 16, RAM: 64GiB, IncludedScratch: 800GB, Price: 1.624,
        GPU: {Stack: cuda, DriverVersion: "12.4", HardwareTarget: "8.6", DeviceCount: 1, VRAM: 24GiB}}
      g5_16xlarge: {ProviderType: g5.16xlarge, VCPUs: 64, RAM: 256GiB, IncludedScratch: 3200GB, Price: 4.096,
        GPU: {Stack: cuda, DriverVersion: "12.4", HardwareTarget: "8.6", DeviceCount: 1, VRAM: 24GiB}}
      g5_12xlarge: {ProviderType: g5.12xlarge, VCPUs: 48, RAM: 192GiB, IncludedScratch: 2400GB, Price: 5.672,
        GPU: {Stack: cuda, DriverVersion: "12.4", HardwareTarget: "8.6", DeviceCount: 4, VRAM: 24GiB}}
      g5_48xlarge: {ProviderType: g5.48xlarge, VCPUs: 192, RAM: 768GiB, IncludedScratch: 9600GB, Price: 16.288,
        GPU: {Stack: cuda, DriverVersion: "12.4", HardwareTarget: "8.6", DeviceCount: 8, VRAM: 24GiB}}
      p4d_24xlarge: {ProviderType: p4d.24xlarge, VCPUs: 96, RAM: 1152GiB, IncludedScratch: 4800GB, Price: 21.957642,
        GPU: {Stack: cuda, DriverVersion: "12.4", HardwareTarget: "8.0", DeviceCount: 8, VRAM: 40GiB}}
