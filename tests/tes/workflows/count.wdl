version 1.0

workflow count {
  input {
    File reads
    String image
    String first = "true"
  }
  call split { input: reads = reads, image = image, first = first }
  scatter (part in split.parts) {
    call lines { input: part = part, image = image }
  }
  call total { input: counts = lines.result, image = image }
  output {
    Int sum = total.sum
    Int parts = length(split.parts)
  }
}

task split {
  input {
    File reads
    String image
    String first
  }
  command <<<
    ~{first}
    awk '{ print > ("part-" NR % 3) }' ~{reads}
  >>>
  output { Array[File] parts = glob("part-*") }
  runtime { docker: image }
}

task lines {
  input {
    File part
    String image
  }
  command <<< wc -l < ~{part} > count.txt >>>
  output { File result = "count.txt" }
  runtime { docker: image }
}

task total {
  input {
    Array[File] counts
    String image
  }
  command <<< cat ~{sep=" " counts} | awk '{ sum += $1 } END { print sum }' >>>
  output { Int sum = read_int(stdout()) }
  runtime { docker: image }
}
