// The stages of .ci/run with the slow tests too, and one more for an agent with a GPU.
// Agents need Python 3.11 or later with its headers, and a C++ compiler.
pipeline {
    agent none
    parameters {
        booleanParam(name: 'GPU', defaultValue: true, description: 'Run scripts/gpu_check on an agent labelled "gpu"')
    }
    options {
        timeout(time: 60, unit: 'MINUTES')
    }
    stages {
        stage('CPU') {
            agent any
            stages {
                stage('Set up') {
                    steps { sh 'scripts/setup dev' }
                }
                stage('Lint') {
                    steps { sh 'scripts/lint' }
                }
                stage('Test') {
                    steps { sh 'scripts/test -m "slow or not slow" --junitxml=build/cpu-tests.xml' }
                    post { always { junit 'build/cpu-tests.xml' } }
                }
            }
        }
        stage('GPU') {
            when {
                beforeAgent true
                expression { params.GPU }
            }
            agent { label 'gpu' }
            steps {
                sh 'scripts/setup dev'
                // Without a device it would only do a dry run, and the stage would pass.
                sh '.venv/bin/python -c "import torch; assert torch.cuda.is_available()"'
                sh 'scripts/gpu_check'
            }
            post { always { archiveArtifacts 'build/gpu_check.md' } }
        }
    }
}
